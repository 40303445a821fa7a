"""`jaxrlhf.Policy`: an actor with a sampler and a run folder, for a training loop that the user writes."""

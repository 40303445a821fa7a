"""`jaxrlhf.Policy`: the core's verbs and a run folder, for a training loop that the user writes."""

"""What samples a turn: our own sampler, or vLLM."""

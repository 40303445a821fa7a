"""Attention over the sampler's paged cache."""

"""Attention within one packed sequence, for every model pass."""

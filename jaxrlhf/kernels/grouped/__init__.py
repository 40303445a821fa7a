"""Grouped products, in which each expert multiplies just its own rows."""

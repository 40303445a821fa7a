"""Tells whether a run fits a TPU slice, without the slice, the weights or the data."""

"""Trained and frozen models, with the methods from which the algorithms are written."""

"""Sequences, and how they are packed into microbatches of fixed shapes."""

"""The training loop, and the step of each stage."""

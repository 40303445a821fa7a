"""What the commands call, besides training."""

"""What a step of each stage does."""

"""The run folder, its checkpoints, its lock and its record."""

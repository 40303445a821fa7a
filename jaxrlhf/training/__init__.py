"""A run's life: its start, the loop, resuming, forking and the export."""

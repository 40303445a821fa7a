"""What a run tells people: metrics, progress and warnings."""

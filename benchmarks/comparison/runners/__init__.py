"""Each module has `run(job, recorder)`, and is imported only in its own tool's process."""

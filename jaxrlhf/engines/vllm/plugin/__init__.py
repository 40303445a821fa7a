"""What vLLM loads of ours. This folder goes on its PYTHONPATH, and the trainer imports nothing from it."""

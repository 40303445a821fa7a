"""Everything that should be seen on a real GPU, in one command: scripts/check_gpu.sh."""

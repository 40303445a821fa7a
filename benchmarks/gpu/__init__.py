"""The checks on a real accelerator: scripts/check_gpu.sh and scripts/check_tpu.sh."""

#!/bin/bash
# Trains on GPUs under Slurm. With jaxrlhf[cuda13] or [cuda] in the active environment, and run_dir on a shared disk:
#   sbatch tpu_scripts/slurm.sbatch --config my_config.py --config.steps=500
#
# A node's GPUs are divided among its tasks, so one task per node does as well. Avoid --gpus-per-task: NCCL may not
# reach the GPUs that Slurm then hides from a task.
#SBATCH --job-name=jaxrlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Ten minutes before the time limit, the trainers get SIGTERM, save and exit with 75.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
max_restarts=10

# --wait ends tasks that hang after another has died. --kill-on-bad-exit would also cut short those about to exit 75.
status=0
srun --wait=300 python -u -m jaxrlhf.train "$@" || status=$?

if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < max_restarts)); then
  scontrol requeue "$SLURM_JOB_ID" # The same command resumes.
fi
exit "$status"

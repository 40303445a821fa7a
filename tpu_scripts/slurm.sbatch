#!/bin/bash
# Trains on GPUs under Slurm. With jaxrlhf[cuda] in the active environment and run_dir on a shared disk:
#   sbatch tpu_scripts/slurm.sbatch --config my_config.py --config.steps=500
#
# One task for each GPU. JAX picks a task's GPU by its local rank, so every task must see all of its node's GPUs:
# do not use --gpus-per-task.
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

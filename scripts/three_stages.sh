#!/usr/bin/env bash
# SFT, a reward model and PPO on SmolLM2-135M, into runs/recipe. Running it again resumes.
# Arguments go to every stage, for example: --config.seed=1
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment
for stage in sft reward ppo; do
  "$VENV/bin/python" -m jaxrlhf.train --config "recipe_$stage" "$@"
done

#!/usr/bin/env bash
# Sets up .venv and runs the quick start. Arguments go to `train`. EXTRAS=cuda13, cuda or tpu is for accelerators.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment "${EXTRAS:-}"
exec "$VENV/bin/python" -m jaxrlhf.train --config "$ROOT/configs/ppo.py" "$@"

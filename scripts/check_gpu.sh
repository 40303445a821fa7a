#!/usr/bin/env bash
# Checks this checkout on one GPU, and writes runs/gpu_check.json. It needs no network and installs nothing: it uses
# $PYTHON, or else .venv, or else python3. `--help` lists its options.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
if [ -z "${PYTHON:-}" ] && [ -x "$VENV/bin/python" ]; then PYTHON=$VENV/bin/python; fi
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python3}" -m benchmarks check_gpu "$@"

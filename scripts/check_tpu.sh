#!/usr/bin/env bash
# Checks and times the kernels on a TPU of one host, and writes runs/tpu_check.json. It installs nothing: it uses
# $PYTHON, or else .venv, or else python3. `--help` lists its options.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
if [ -z "${PYTHON:-}" ] && [ -x "$VENV/bin/python" ]; then PYTHON=$VENV/bin/python; fi
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python3}" -m benchmarks check_tpu "$@"

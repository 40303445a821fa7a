#!/usr/bin/env bash
# Runs the tests that need the accelerators' own software: each compiler that can be installed here, and the JAX for
# which the Hopper kernels are written. That needs Python 3.12, so it goes into .venv-compilers, without PyTorch.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment test
cd "$ROOT"

tests_venv=$VENV
VENV=$tests_venv-compilers
if ! "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
  python=$(python_of 3.12 "$VENV-python")
  "$python" -m venv --clear "$VENV"
fi
prepare_environment cuda-compiler
"$VENV/bin/python" -m pip install --quiet --constraint "$(constraints_for test)" pytest
if ! prepare_environment tpu 2>"$VENV/tpu.log"; then
  echo "Left out the tests that need [tpu], which cannot be installed: $(grep ERROR "$VENV/tpu.log" | tail -n 1)"
fi

# The first files need no PyTorch. The last runs its steps there, and compares them with PyTorch here. Each run uses
# one core, so they go side by side.
"$VENV/bin/python" -m pytest --quiet -m compiler tests/planning/test_*_compiler.py tests/kernels/test_kernels.py "$@" &
status=0
JAXRLHF_TEST_HOPPER_PYTHON=$VENV/bin/python "$tests_venv/bin/python" -m pytest --quiet -m compiler \
  tests/kernels/test_steps.py "$@" || status=$?
wait $! || status=$?
exit $status

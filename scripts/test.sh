#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest: `-m slow` runs the long tests that are left out otherwise.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment test
cd "$ROOT"
exec "$VENV/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal \
  -m "not slow and not vllm and not compiler" "$@"

#!/usr/bin/env bash
# Runs the tests that compile for absent GPUs and TPUs, with each compiler that can be installed here.
# They go into .venv-compilers (0.6 GB each), since in .venv they would slow the start of every process.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment test
cd "$ROOT"

site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

tests_venv=$VENV
VENV=$tests_venv-compilers
if [ ! -x "$VENV/bin/pip" ]; then "$tests_venv/bin/python" -m venv "$VENV"; fi
site_packages "$tests_venv" >"$(site_packages "$VENV")/tests.pth" # All else is shared.

installed=0
for extra in cuda-compiler tpu; do
  if prepare_environment "$extra" 2>"$VENV/$extra.log"; then
    installed=1
  else
    echo "Left out the tests that need [$extra], which cannot be installed: $(grep ERROR "$VENV/$extra.log" | tail -n 1)"
  fi
done
if ((installed)); then exec "$VENV/bin/python" -m pytest --quiet -m compiler "$@"; fi

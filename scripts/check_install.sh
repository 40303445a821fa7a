#!/usr/bin/env bash
# Installs the project as a user would, outside the checkout and without PyTorch, and runs a short PPO job.
# Each argument is PYTHON:VERSIONS. VERSIONS names a file in constraints/, and a wheel is installed at those; or it is
# `newest`, for a plain install from a git URL. Unless it is `default`, the core tests follow.
# Set PYTHON311, PYTHON312 and so on to choose the interpreters.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
export TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu HF_HUB_DISABLE_TELEMETRY=1 JAXRLHF_CACHE=$WORK/cache
unset PYTHONPATH

say() { echo "[${SECONDS} s] $*" >&2; }

# Shows a command's output only if it fails.
quietly() {
  "$@" >"$WORK/log" 2>&1 && return
  tail -n 60 "$WORK/log" >&2
  echo "Failed: $*" >&2
  return 1
}

# install_and_train NAME PYTHON REQUIREMENT...
install_and_train() {
  local folder=$WORK/$1 python=$WORK/$1/venv/bin/python
  say "Installing $1 with $("$2" --version)"
  "$2" -m venv "$folder/venv"
  quietly "$python" -m pip install --no-compile "${@:3}"
  cd "$folder"
  "$python" -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") and "PyTorch came with it.")'
  venv/bin/jaxrlhf train --config ppo --help >help.txt
  quietly grep "The peak rate" help.txt # A docstring, which is read from the installed source.
  say "Training with JAX $("$python" -c 'import jax; print(jax.__version__)')"
  "$python" -m jaxrlhf.train --config ppo --config.steps=2 --config.rollout.prompts_per_step=4 \
    --config.rollout.max_new_tokens=4 --config.critic.num_layers=1
  test "$(wc -l <runs/ppo/metrics.jsonl)" -eq 2
  ls runs/ppo/export/model.safetensors runs/ppo/report.html runs/ppo/tensorboard/events.* >/dev/null
  rm -r runs
}

if (($# == 0)); then set -- 3.11:floors 3.12:default 3.13:newest; fi
prepare_environment test

# A copy of the working tree, as leftovers in build/ could stand in for files that setup.cfg leaves out.
mkdir "$WORK/source"
cd "$ROOT"
git ls-files -z --cached --others --exclude-standard |
  tar --create --null --files-from - --ignore-failed-read | tar --extract --directory "$WORK/source"
cd "$WORK/source"
git init --quiet
git add --all
git -c user.name=check -c user.email=check@example.invalid commit --quiet --no-gpg-sign --message "Working tree"

say "Working out the expected numbers with PyTorch"
quietly "$VENV/bin/python" -m tests.core.expected "$WORK/expected"
quietly "$VENV/bin/python" -m pip wheel --no-deps --wheel-dir "$WORK/dist" .

for job in "$@"; do
  python=$(python_of "${job%:*}" "$WORK/python${job%:*}")
  versions=${job#*:} pins=()
  if [ "$versions" = newest ]; then
    install_and_train "${job/:/-}" "$python" "git+file://$WORK/source"
  else
    pins=(--constraint "$ROOT/constraints/$versions.txt")
    install_and_train "${job/:/-}" "$python" "${pins[@]}" "$WORK"/dist/jaxrlhf-*.whl
  fi
  if [ "$versions" != default ]; then
    say "Running the core tests"
    quietly venv/bin/python -m pip install --no-compile "${pins[@]}" pytest hypothesis
    cp -r "$WORK/source/tests" "$WORK/source/pyproject.toml" . # Without the source, so that the installed one is tested.
    JAXRLHF_EXPECTED=$WORK/expected venv/bin/python -m pytest --quiet tests/core \
      tests/test_objectives.py tests/test_config.py tests/data/test_packing.py tests/data/test_order.py
  fi
  cd "$WORK" && rm -rf "${WORK:?}/${job/:/-}"
done
say "All installations work."

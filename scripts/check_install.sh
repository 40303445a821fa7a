#!/usr/bin/env bash
# Installs the project as a user would, outside the checkout and without PyTorch, and runs a short PPO job: from a wheel
# on Python 3.11, and from a git URL on Python 3.12 with the newest JAX, which then runs the core tests.
# Set PYTHON311 and PYTHON312 to choose the interpreters.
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

# python_of VERSION [CHOICE]. A pyenv shim may be on the PATH and still not run, so each candidate is tried.
python_of() {
  local version=$1 candidate candidates=("python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python)
  [ -z "${2:-}" ] || candidates=("$2")
  for candidate in "${candidates[@]}"; do
    if [[ $("$candidate" --version 2>/dev/null) == "Python $version."* ]]; then
      echo "$candidate"
      return
    fi
  done
  if [ -z "${2:-}" ] && command -v micromamba >/dev/null &&
    quietly micromamba create --yes --prefix "$WORK/python$version" --channel conda-forge "python=$version"; then
    echo "$WORK/python$version/bin/python"
    return
  fi
  echo "Python $version is needed. Install it, or name it in PYTHON${version/./}." >&2
  return 1
}

# install_and_train NAME PYTHON REQUIREMENT...
install_and_train() {
  local folder=$WORK/$1 python=$WORK/$1/venv/bin/python
  say "Installing from the $1 on $("$2" --version)"
  "$2" -m venv "$folder/venv"
  quietly "$python" -m pip install --no-compile --upgrade "${@:3}"
  cd "$folder"
  "$python" -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") and "PyTorch came with it.")'
  venv/bin/jaxrlhf train --config ppo --help >help.txt
  grep -q "The peak learning rate" help.txt
  say "Training with JAX $("$python" -c 'import jax; print(jax.__version__)')"
  "$python" -m jaxrlhf.train --config ppo --config.steps=2 --config.rollout.prompts_per_step=4 \
    --config.rollout.max_new_tokens=4 --config.critic.num_layers=1
  test "$(wc -l <runs/ppo/metrics.jsonl)" -eq 2
  ls runs/ppo/export/model.safetensors runs/ppo/report.html runs/ppo/tensorboard/events.* >/dev/null
  rm -r runs
}

python311=$(python_of 3.11 "${PYTHON311:-}")
python312=$(python_of 3.12 "${PYTHON312:-}")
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

install_and_train wheel "$python311" "$WORK"/dist/jaxrlhf-*.whl
install_and_train repository "$python312" "git+file://$WORK/source" jax pytest pytest-xdist hypothesis

say "Running the core tests"
cp -r "$WORK/source/tests" "$WORK/source/pyproject.toml" . # Without the source, so that the installed package is tested.
JAXRLHF_EXPECTED=$WORK/expected venv/bin/python -m pytest --quiet --numprocesses 2 --dist worksteal \
  tests/core tests/test_objectives.py tests/test_config.py tests/data/test_packing.py tests/data/test_order.py
say "Both installations work."

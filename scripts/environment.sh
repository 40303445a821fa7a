# shellcheck shell=bash
# Sourced by the other scripts. `prepare_environment [EXTRAS]` makes .venv and installs the project into it, and does
# nothing if setup.cfg has not changed since. Set PYTHON to choose the interpreter.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}

find_python() {
  for candidate in ${PYTHON:-python3.11 python3 python3.12 python3.13}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "jaxrlhf needs Python 3.11 or newer. Install it, or name it in PYTHON." >&2
  return 1
}

prepare_environment() {
  local extras=${1:-} python
  local installed="$VENV/installed-${extras:-core}.cfg"
  cmp -s "$ROOT/setup.cfg" "$installed" && return
  if [ ! -x "$VENV/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$VENV"
  fi
  echo "Installing into $VENV. This takes a few minutes the first time." >&2
  "$VENV/bin/python" -m pip install --quiet --editable "$ROOT${extras:+[$extras]}"
  cp "$ROOT/setup.cfg" "$installed"
}

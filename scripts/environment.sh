# shellcheck shell=bash
# Sourced by the other scripts. `prepare_environment [EXTRAS]` makes .venv and installs the project into it, at the
# versions in constraints/. It does nothing if those have not changed since.
# PYTHON chooses the interpreter, VENV another folder, and CONSTRAINTS another file's name, such as floors.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}
unset PYTHONDONTWRITEBYTECODE # Nothing is compiled at install, so each start would compile it anew.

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

# python_of VERSION FOLDER. A pyenv shim may be on the PATH and still not run, so each candidate is tried. If none is
# found, micromamba puts one into the folder.
python_of() {
  local version=$1 choice=PYTHON${1/./} candidate candidates=("python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python)
  [ -z "${!choice:-}" ] || candidates=("${!choice}")
  for candidate in "${candidates[@]}"; do
    if [[ $("$candidate" --version 2>/dev/null) == "Python $version."* ]]; then
      echo "$candidate"
      return
    fi
  done
  if [ -z "${!choice:-}" ] && command -v micromamba >/dev/null &&
    micromamba create --quiet --yes --prefix "$2" --channel conda-forge "python=$version" >&2; then
    echo "$2/bin/python"
    return
  fi
  echo "Python $version is needed. Install it, or name it in $choice." >&2
  return 1
}

# constraints_for EXTRAS
constraints_for() {
  local name=default
  case ",$1," in
    *,vllm,*) name=vllm ;;
    *,cuda,*) name=cuda ;;
  esac
  echo "$ROOT/constraints/${CONSTRAINTS:-$name}.txt"
}

prepare_environment() {
  local extras=${1:-} python constraints
  local installed="$VENV/installed-${extras:-core}.cfg"
  constraints=$(constraints_for "$extras")
  cat "$ROOT/setup.cfg" "$constraints" | cmp -s - "$installed" && return
  if [ ! -x "$VENV/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$VENV"
  fi
  echo "Installing into $VENV. This takes a few minutes the first time." >&2
  "$VENV/bin/python" -m pip install --quiet --no-compile --constraint "$constraints" \
    --editable "$ROOT${extras:+[$extras]}" || return
  cat "$ROOT/setup.cfg" "$constraints" >"$installed"
}

#!/bin/bash
# Installs the checkout in ROOT/venv: install.sh ROOT CHECKOUT CONFIG_FOLDER.
set -euo pipefail
root=$1 checkout=$2 inputs=$3

# A TPU image's Python can be too old for JAX. It only fetches uv, which fetches a newer one.
uv=$root/uv/bin/uv
if [[ ! -x $uv ]]; then python3 -m pip install --quiet --upgrade --target "$root/uv" uv; fi
"$uv" venv --quiet --allow-existing --python 3.12 "$root/venv"

cd "$checkout"
packages=(--editable '.[tpu,gcs]')
if [[ -f $inputs/requirements.txt ]]; then packages+=(-r "$inputs/requirements.txt"); fi
"$uv" pip install --quiet --python "$root/venv/bin/python" "${packages[@]}"

#!/bin/bash
# Installs the checkout in ROOT/venv: install.sh ROOT CHECKOUT CONFIG_FOLDER.
set -euo pipefail
root=$1 checkout=$2 inputs=$3

# A TPU image's Python can be too old for JAX. It only fetches uv, which fetches a newer one.
uv=$root/uv/bin/uv
if [[ ! -x $uv ]]; then python3 -m pip install --quiet --upgrade --target "$root/uv" uv; fi
"$uv" venv --quiet --allow-existing --python 3.12 "$root/venv"

# The same versions after every preemption. The launcher does not read the config, so all that one may need is here.
cd "$checkout"
install=("$uv" pip install --quiet --python "$root/venv/bin/python" --editable '.[tpu,gcs,math,wandb]')
"${install[@]}" --constraints constraints/default.txt
# The user's own pins may replace those, within the project's ranges. What they do not touch stays.
if [[ -f $inputs/requirements.txt ]]; then "${install[@]}" -r "$inputs/requirements.txt"; fi

#!/bin/bash
# Stands in, by the name it is called under, for a worker's Python, uv and trainer, and for Slurm.
set -eu
case ${0##*/} in
  python3) # -m pip install ... --target FOLDER uv
    folder=${*: -2:1}
    mkdir -p "$folder/bin"
    ln -sf "$CLOUD/bin/python3" "$folder/bin/uv"
    ;;
  uv)
    if [[ $1 == venv ]]; then
      mkdir -p "${*: -1}/bin"
      ln -sf "$CLOUD/bin/python3" "${*: -1}/bin/python"
    else
      [[ -f setup.cfg && -f jaxrlhf/train.py && -f constraints/default.txt ]]
      echo "$*" >>"$CLOUD/installs"
      if [[ -e $CLOUD/break-install ]]; then echo "No solution found" && exit 1; fi
    fi
    ;;
  python) # Records how it was started, then does as the test says.
    seen=$CLOUD/seen/$HOSTNAME
    mkdir -p "$seen"
    printf '%s\0' "$@" >"$seen/arguments"
    env -0 >"$seen/environment"
    find . -type f >"$seen/files"
    echo >>"$seen/starts"
    START=$(wc -l <"$seen/starts")
    WORKER=${HOSTNAME##*-}
    export START WORKER
    exec bash "$CLOUD/trainer"
    ;;
  srun)
    printf '%s\0' "$@" >"$CLOUD/srun"
    exit "$SRUN_STATUS"
    ;;
  scontrol) echo "$*" >"$CLOUD/scontrol" ;;
esac

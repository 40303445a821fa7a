#!/bin/bash
# Looks after the run on one TPU worker: worker.sh prepare|start|report|log|stop.
# gcloud repeats a command when its connection drops, so each is safe to repeat.
set -euo pipefail
umask 077

archive=$HOME/jaxrlhf-job.tar.gz
root=$HOME/.jaxrlhf
job=$root/job
# The run's processes hold this lock. Unlike a process id, it cannot outlive them or a reboot.
lock=$root/running.lock
mkdir -p "$root"

is_running() { ! flock --shared --nonblock "$lock" true; }

prepare() {
  exec 8>"$root/install.lock"
  flock 8 # An install from a dropped connection may still be going.
  if is_running; then return; fi
  rm -rf "$job"
  mkdir "$job"
  tar --extract --gzip --touch --file "$archive" --directory "$job"
  bash "$job/code/tpu_scripts/install.sh" "$root" "$job/code" "$job/inputs" >&2
}

start() {
  if [[ -e $job/started ]]; then return; fi
  exec 9>"$lock"
  flock --wait 10 9
  touch "$job/started"
  rm -f "$archive" # It holds the tokens.
  # With a session of its own and none of the connection's streams, the run outlives SSH.
  setsid bash "$0" run </dev/null >>"$job/log" 2>&1 &
  echo $! >"$job/pid"
}

run() {
  local arguments variable status=0
  mapfile -d '' arguments <"$job/arguments"
  # `export` is built into the shell, so no process has a token among its arguments.
  while IFS= read -r -d '' variable; do export "${variable?}"; done <"$job/environment"
  rm "$job/environment"
  unset TPU_SKIP_MDS_QUERY # Any value stops JAX from finding the other hosts.
  cd "$job/inputs"
  trap : TERM # At a shutdown, stay to record how the trainer ends.
  "$root/venv/bin/python" -u -m jaxrlhf.train "${arguments[@]}" || status=$?
  echo "The trainer exited with status $status." || true # The disk may be full.
  ln -s "$status" "$job/status" # A link appears whole or not at all.
}

report() {
  local state=idle id=- lines=0
  if [[ -e $job/started ]]; then
    id=$(<"$job/id")
    if is_running; then state=running; else state=rebooted; fi
    # In this order, a run that ends meanwhile is not taken for rebooted, and its last lines are counted.
    if [[ -L $job/status ]]; then state=$(readlink "$job/status"); fi
  fi
  if [[ -e $job/log ]]; then lines=$(wc -l <"$job/log"); fi
  echo "report $HOSTNAME $state $id $lines"
}

# Every worker gets the same list of HOST:FIRST,LAST and prints its own lines.
log() {
  local range
  for range in "$@"; do
    if [[ ${range%:*} == "$HOSTNAME" ]]; then sed -n "${range#*:}s/^/[$HOSTNAME] /p" "$job/log"; fi
  done
}

stop() {
  # Not SIGTERM: a host whose peers are gone can neither save nor leave its collective.
  if is_running; then kill -KILL -- "-$(<"$job/pid")" || true; fi
  flock --wait 60 "$lock" true
  rm -f "$job/started"
}

case ${1-} in
  prepare | start | run | report | log | stop) "$@" ;;
  *) echo "usage: worker.sh prepare|start|report|log|stop" >&2; exit 2 ;;
esac

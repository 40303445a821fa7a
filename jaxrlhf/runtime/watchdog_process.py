"""The watchdog's other half: `python watchdog_process.py TRAINER_PID DUMPS_FD EXIT_FD`.

Its input is the trainer's heartbeats, each the shortest time limit of the calls under way as `<SECONDS>`, or `<0>`.
Between them, a byte stands for each signal that the trainer gets.
"""

import contextlib
import os
import re
import select
import signal
import sys
import time

import psutil

DUMP_SIGNAL = signal.SIGVTALRM  # Makes a process write its threads' stacks, for which it needs no interpreter lock.
_GRACE_SECONDS = 10  # Beyond the time limit, or after a request to stop, since a busy machine stalls too.


def main(trainer: int, dumps: int, exit_pipe: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process.
    if not _gets_stuck(trainer):
        return
    os.kill(trainer, DUMP_SIGNAL)
    dump = b""
    while select.select([dumps], [], [], 1)[0] and (more := os.read(dumps, 1 << 16)):
        dump += more
    with contextlib.suppress(OSError):
        os.write(2, _explained(dump.decode(errors="replace")).encode())
    os.write(exit_pipe, b"1")
    for _ in range(10 * _GRACE_SECONDS):
        time.sleep(0.1)
        if os.getppid() != trainer:
            return
    os.kill(trainer, signal.SIGKILL)  # Where that pipe does nothing.


def _gets_stuck(trainer: int) -> bool:
    """Waits until it does, or has gone. Seconds are counted and not read off a clock, as a run may be suspended."""
    limit, is_stopping, silence = 0, False, 0
    while not limit or silence < _GRACE_SECONDS + (0 if is_stopping else limit):
        if select.select([0], [], [], 1)[0]:
            if not (received := os.read(0, 1 << 16)):
                return False
            is_stopping |= bool({signal.SIGINT, signal.SIGTERM, signal.SIGHUP} & set(received))
            if beats := re.findall(rb"<(\d+)>", received):
                limit, silence = int(beats[-1]), 0
        elif os.getppid() != trainer:  # Its forked children may keep the pipe open.
            return False
        elif psutil.Process(trainer).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            silence += 1
    return True


def _explained(dump: str) -> str:
    """Only the threads that run a user's code are shown."""
    threads = [block.splitlines()[1:] for block in dump[dump.lower().find("thread 0x") :].split("\n\n")]
    shown = [
        lines
        for lines in threads
        if any(re.search(r"runner.py.* in _run$|event_loop.py.* in run_step$", line) for line in lines)
        and "/threading.py" not in lines[0]
    ]
    stacks = "\n\n".join("\n".join(lines) for lines in shown or threads)
    culprit = "A reward function" if "rewards/functions.py" in stacks else "A tool, an environment or an async function"
    return (
        f"\nError: {culprit} is stuck, and keeps every other thread from running. Innermost call first:\n{stacks}\n"
        "Nothing can be saved now, so the same command goes on from the last checkpoint. Do such work in a process "
        "that can be ended: on a reward function, set isolate=True.\n"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

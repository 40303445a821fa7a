"""Cleans up after a trainer, however it ends: `python keeper.py TRAINER_PID FOLDER [COMMAND ...]`.

It leads a process group in which it runs the command, if there is one. When the trainer or the command has gone, or on
SIGUSR1, it deletes the folder and ends the whole group. It runs as a script, on the standard library alone.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

_SECONDS_TO_END = 10


def main(trainer: str, folder: str, *command: str) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, and the step must go on.
    try:
        child = subprocess.Popen(command) if command else None
        while os.getppid() == int(trainer) and not (child and child.poll() is not None) and not stop.wait(0.1):
            pass
        if child:
            os.killpg(0, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error}", flush=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])

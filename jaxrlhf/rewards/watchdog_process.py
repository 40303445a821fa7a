"""The watchdog's other half: `python watchdog_process.py TRAINER_PID DUMPS_FD`, on the standard library alone.

Its input is the trainer's heartbeats, and the number of each signal that the trainer gets.
"""

import contextlib
import os
import select
import signal
import sys

BUSY, IDLE = b"\xfe", b"\xff"
DUMP_SIGNAL = signal.SIGVTALRM  # Makes the trainer write its threads' stacks.
_PATIENCE = 10  # Seconds without a heartbeat, after a request to stop.


def main(trainer: int, dumps: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process.
    is_busy, is_stopping, silence = False, False, 0
    while not (ready := select.select([0, dumps], [], [], 1)[0]) or dumps not in ready:
        if ready:
            for byte in os.read(0, 4096):
                is_stopping |= byte in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
                if bytes([byte]) in (BUSY, IDLE):
                    is_busy, silence = bytes([byte]) == BUSY, 0
        elif os.getppid() != trainer:  # Its forked children may keep the pipes open.
            return
        elif is_busy and is_stopping and (silence := silence + 1) == _PATIENCE:
            os.kill(trainer, DUMP_SIGNAL)
    dump = b""
    while select.select([dumps], [], [], 0.5)[0] and (more := os.read(dumps, 1 << 16)):
        dump += more
    if dump:
        with contextlib.suppress(OSError):
            os.write(2, _explained(dump.decode(errors="replace")).encode())
        if silence >= _PATIENCE and os.getppid() == trainer:
            os.kill(trainer, signal.SIGKILL)


def _explained(dump: str) -> str:
    """Only the threads that run a reward's code are shown."""
    threads = [block.splitlines()[1:] for block in dump[dump.lower().find("thread 0x") :].split("\n\n")]
    marks = ("rewards/calls.py", "asyncio/events.py")
    shown = [
        lines
        for lines in threads
        if any(mark in line for line in lines for mark in marks) and "/threading.py" not in lines[0]
    ]
    stacks = "\n\n".join("\n".join(lines) for lines in shown or threads)
    return (
        f"\nError: A reward function is stuck, and keeps every other thread from running. Innermost call first:\n"
        f"{stacks}\nNothing can be saved now, so the same command goes on from the last checkpoint. With "
        "isolate=True on that function, its time limit ends only the call.\n"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

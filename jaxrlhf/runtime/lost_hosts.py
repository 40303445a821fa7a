"""Turns the loss of another host into one message.

A collective that breaks raises an error. Otherwise JAX's C++ runtime prints a stack and aborts, and no Python runs. So
native output goes through this file as a script, on the standard library alone, which outlives the abort.
"""

import contextlib
import os
import re
import signal
import sys

_MESSAGE = (
    b"Error: Another host has ended or is out of reach, and its own log says why. The state cannot be saved without "
    b"it. Run the same command on all hosts to go on from the last checkpoint.\n"
)
_IN_AN_ERROR = re.compile(
    r"Gloo .*failed|gloo/transport|remote process exited|tasks are unhealthy|Failed to send RPC to coordination"
)
_IN_THE_NATIVE_LOG = re.compile(
    rb"Polled an error from coordination service|Use error polling to propagate|distributed service detected fatal"
)


def is_lost_host(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and bool(_IN_AN_ERROR.search(str(error)))


def report_lost_host() -> None:
    """Through the filter, so that it is said once even if the runtime notices too."""
    os.write(2, _MESSAGE)


def filter_native_log() -> None:
    """For the rest of the process. Python's own output goes straight to where it went, so a terminal stays one."""
    from jaxrlhf.runtime.children import start_helper

    reading, writing = os.pipe()
    start_helper(__file__, stdin=reading)
    sys.stderr.flush()
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(writing, 2)
    os.close(reading)
    os.close(writing)


def _filter() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process.
    is_lost = False
    for line in sys.stdin.buffer:
        if not is_lost:
            is_lost = line == _MESSAGE or bool(_IN_THE_NATIVE_LOG.search(line))
            with contextlib.suppress(OSError):
                os.write(2, _MESSAGE if is_lost else line)


if __name__ == "__main__":
    _filter()

"""Ends a run in which a user's code keeps the interpreter lock, so that no time limit or signal handler can run.

The runner sends heartbeats to `watchdog_process.py`. When they cease, that reports our stacks and has us exit.
"""

import contextlib
import ctypes
import faulthandler
import functools
import math
import os
import signal
import sys
from ctypes import c_char, c_int, c_size_t, c_void_p

from jaxrlhf.runtime import watchdog_process
from jaxrlhf.runtime.children import start_helper
from jaxrlhf.runtime.watchdog_process import DUMP_SIGNAL

_SIGEV_THREAD = 2


class Watchdog:
    """Make it in the main thread, and one at a time, as a process has one wake-up descriptor."""

    def __init__(self) -> None:
        beats, self._beats = os.pipe()
        dumps, self._dumps = os.pipe()
        pipes = [dumps, _exit_pipe()[0]]
        self._process = start_helper(watchdog_process.__file__, os.getpid(), *pipes, stdin=beats, pass_fds=pipes)
        os.close(beats)
        os.close(dumps)
        os.set_blocking(self._beats, False)
        self._usual_wakeup = signal.set_wakeup_fd(self._beats, warn_on_full_buffer=False)  # It needs no lock.
        faulthandler.register(DUMP_SIGNAL, self._dumps)

    def beat(self, limit: float) -> None:
        """`limit` is the shortest time limit of the calls under way, or 0."""
        with contextlib.suppress(OSError):
            os.write(self._beats, b"<%d>" % math.ceil(limit))

    def close(self) -> None:
        faulthandler.unregister(DUMP_SIGNAL)
        signal.set_wakeup_fd(self._usual_wakeup)
        os.close(self._beats)
        os.close(self._dumps)
        self._process.kill()
        self._process.wait()


class _AsyncRead(ctypes.Structure):
    """Linux's `struct aiocb`, with the `struct sigevent` in it."""

    _fields_ = (
        ("descriptor", c_int),
        ("opcode_and_priority", c_int * 2),
        ("buffer", c_void_p),
        ("size", c_size_t),
        ("argument", c_void_p),
        ("signal", c_int),
        ("notify", c_int),
        ("function", c_void_p),
        ("rest", c_char * 256),
    )


@functools.cache
def _exit_pipe() -> tuple[int, _AsyncRead]:
    """A pipe, and what must stay in memory for it. On Linux, a byte in it makes this process exit with status 1.

    No Python can run by then, so the C library reads the pipe, with `_exit(1)` as the read's callback. The timer of
    `faulthandler` could exit too, but would also end a run that has only been suspended.
    """
    reading, writing = os.pipe()
    request = _AsyncRead(descriptor=reading, size=1, argument=1, notify=_SIGEV_THREAD)
    if sys.platform == "linux":
        library = ctypes.CDLL("librt.so.1")
        request.buffer = ctypes.addressof(request) + ctypes.sizeof(request) - 1
        request.function = ctypes.cast(library._exit, c_void_p)
        library.aio_read(ctypes.byref(request))
    return writing, request

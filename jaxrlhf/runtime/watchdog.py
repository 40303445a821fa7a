"""Ends a run in which a user's code keeps the interpreter lock, so that no time limit or signal handler can run.

The timer of `faulthandler` needs no lock. Unless a heartbeat sets it again, it prints all stacks and exits with 1.
"""

import faulthandler
import os
import signal
import threading
import time

_GRACE_SECONDS = 10  # Beyond the time limit, since a busy machine stalls too.
_LONGEST_LIMIT = 1e6  # The timer refuses what is far longer.


class Watchdog:
    """Make it in the main thread, and one at a time, as a process has one such timer."""

    def __init__(self) -> None:
        self._limit = 0.0
        self._set_at = 0.0
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._usual_handler = signal.getsignal(signal.SIGTSTP)
        if self._usual_handler == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)

    def beat(self, limit: float) -> None:
        """`limit` is the shortest time limit of the calls under way, or 0."""
        with self._lock:
            if limit == self._limit and time.monotonic() - self._set_at < 1:  # Each setting starts a thread.
                return
            if limit:
                faulthandler.dump_traceback_later(min(limit, _LONGEST_LIMIT) + _GRACE_SECONDS, file=2, exit=True)
            elif self._limit:
                faulthandler.cancel_dump_traceback_later()
            self._limit = limit
            self._set_at = time.monotonic()

    def close(self) -> None:
        self.beat(0)
        if self._usual_handler == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def _suspend(self, *_: object) -> None:
        """Ctrl-Z. The timer would run on, so it is off until the next heartbeat."""
        if os.getpid() != self._process_id:  # A forked child has no timer.
            signal.raise_signal(signal.SIGSTOP)
            return
        with self._lock:
            self.beat(0)
            signal.raise_signal(signal.SIGSTOP)

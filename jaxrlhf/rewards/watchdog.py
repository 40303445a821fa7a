"""Ends a run in which a reward or a tool keeps the interpreter lock, so that no time limit or signal handler can run.

While calls are under way, a thread of ours sends heartbeats to `watchdog_process.py`, which acts when they cease.
"""

import contextlib
import faulthandler
import math
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from jaxrlhf.log import logger
from jaxrlhf.rewards import watchdog_process
from jaxrlhf.rewards.watchdog_process import DUMP_SIGNAL
from jaxrlhf.runtime.children import start_helper


class _Watchdog:
    """Does nothing unless it is running. There is one, as a process has one wake-up descriptor."""

    def __init__(self) -> None:
        self._is_running = False
        self._calls: dict[int, tuple[str, float]] = {}  # By thread: the reward ("" for a tool), and its time limit.
        self._lock = threading.Lock()
        self._beats = self._dumps = -1

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._is_running or threading.current_thread() is not threading.main_thread():
            yield
            return
        (beats, self._beats), (dumps, self._dumps) = os.pipe(), os.pipe()
        process = start_helper(watchdog_process.__file__, os.getpid(), dumps, stdin=beats, pass_fds=[dumps])
        os.close(beats)
        os.close(dumps)
        os.set_blocking(self._beats, False)
        usual_wakeup = signal.set_wakeup_fd(self._beats, warn_on_full_buffer=False)  # Written to without the lock.
        faulthandler.register(DUMP_SIGNAL, self._dumps)
        self._is_running, ended = True, threading.Event()
        threading.Thread(target=self._keep_beating, args=(ended,), daemon=True).start()
        try:
            with self._warning_of_alarms():
                yield
        finally:
            ended.set()
            with self._lock:
                self._is_running = False
                self._calls.clear()
            faulthandler.unregister(DUMP_SIGNAL)
            signal.set_wakeup_fd(usual_wakeup)
            os.close(self._beats)
            os.close(self._dumps)
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def watching(self, name: str, timeout: float) -> Iterator[None]:
        """For the thread that makes the call."""
        with self._lock:
            self._calls[threading.get_ident()] = (name, timeout)
        self._beat()
        try:
            yield
        finally:
            with self._lock:
                self._calls.pop(threading.get_ident(), None)
            self._beat()

    def _keep_beating(self, ended: threading.Event) -> None:
        while not ended.wait(1):
            self._beat()

    def _beat(self) -> None:
        with self._lock:
            if self._is_running:
                limit = min((math.ceil(timeout) for _, timeout in self._calls.values()), default=0)
                with contextlib.suppress(OSError):
                    os.write(self._beats, b"<%d>" % limit)

    @contextlib.contextmanager
    def _warning_of_alarms(self) -> Iterator[None]:
        """Python refuses a handler outside the main thread, and a function that catches all errors would hide that."""
        set_handler, warned = signal.signal, set[str]()

        def set_or_warn(number: int, handler: Any) -> Any:
            names = {name for name, _ in list(self._calls.values()) if name}
            if threading.current_thread() is not threading.main_thread() and names - warned:
                warned.update(names)
                logger.warning(
                    f"The reward {' or '.join(sorted(names))} sets a signal handler, as math-verify's time limits do. "
                    "That fails in a thread, so its scores may be wrong. Set isolate=True on it."
                )
            return set_handler(number, handler)

        signal.signal = set_or_warn  # type: ignore[assignment]
        try:
            yield
        finally:
            signal.signal = set_handler


watchdog = _Watchdog()

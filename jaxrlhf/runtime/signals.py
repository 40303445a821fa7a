"""Turns SIGTERM, SIGHUP, Ctrl-C and a closed pipe into a request to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from jaxrlhf.log import pipe_closed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Signals belong to the whole process, and so does this state.
_arrivals: list[float] = []
_displaced_handlers: dict[int, Any] = {}
_forking = threading.local()


@contextlib.contextmanager
def noting_stop_requests() -> Iterator[None]:
    """The first signal is only noted. A Ctrl-C after it raises KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` means to go on.
            _displaced_handlers[number] = signal.signal(number, _note) or signal.SIG_DFL
    try:
        yield
    finally:
        _restore_handlers()
        pipe_closed.clear()


def stop_requested() -> bool:
    return bool(_arrivals) or pipe_closed.is_set()


def seconds_since_signal() -> float:
    """The time since the first signal to stop, or 0 if none has come."""
    return time.monotonic() - _arrivals[0] if _arrivals else 0.0


def _note(number: int, _: object) -> None:
    if _arrivals and number == signal.SIGINT:
        raise KeyboardInterrupt
    _arrivals.append(time.monotonic())


def _restore_handlers() -> None:
    while _displaced_handlers:
        signal.signal(*_displaced_handlers.popitem())
    _arrivals.clear()


def _before_fork() -> None:
    # Python forgets a signal that reaches a child before its handlers are back, so it has to wait.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _displaced_handlers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """With our handlers, a reward's child would outlive `terminate()`, and its pool would wait for ever."""
    _restore_handlers()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)

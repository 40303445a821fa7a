"""`signal.alarm` in any thread. Checkers such as math-verify need it, and Python allows it only in the main thread.

A thread's alarm is a timer, which raises the handler's exception in that thread. Unlike a real signal, it cannot
interrupt one long call of native code.
"""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_real_signal = signal.signal
_real_alarm = signal.alarm
_real_setitimer = signal.setitimer
_firing = threading.Lock()


class _ThreadAlarm(threading.local):
    handler: Any = signal.SIG_DFL
    timer: threading.Timer | None = None


_own = _ThreadAlarm()


@contextlib.contextmanager
def in_all_threads(before_handler: Callable[[], None]) -> Iterator[None]:
    """Makes alarms work in all threads. `before_handler` is called in a thread that is about to set a handler."""

    def set_handler(number: int, handler: Any) -> Any:
        if number != signal.SIGALRM or threading.current_thread() is threading.main_thread():
            return _real_signal(number, handler)
        before_handler()
        previous = _own.handler
        _own.handler = handler
        return previous

    vars(signal).update(signal=set_handler, alarm=_alarm, setitimer=_setitimer)
    try:
        yield
    finally:
        vars(signal).update(signal=_real_signal, alarm=_real_alarm, setitimer=_real_setitimer)


def work_here() -> bool:
    return signal.alarm is _alarm or threading.current_thread() is threading.main_thread()


def _alarm(seconds: int) -> int:
    return 0 if _set_timer(seconds) else _real_alarm(seconds)


def _setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
    if which == signal.ITIMER_REAL and _set_timer(seconds):
        return 0.0, 0.0
    return _real_setitimer(which, seconds, interval)


def _set_timer(seconds: float) -> bool:
    """Sets this thread's timer, or cancels it if `seconds` is 0. Returns False in a thread without its own alarm."""
    if not (_own.timer or callable(_own.handler)):
        return False
    if _own.timer:
        with _firing:
            _own.timer.cancel()
        _own.timer = None
    if seconds:
        _own.timer = threading.Timer(seconds, _fire, (threading.get_ident(), _own.handler))
        _own.timer.daemon = True
        _own.timer.start()
    return True


def _fire(thread: int, handler: Callable[..., Any]) -> None:
    try:
        handler(signal.SIGALRM, sys._current_frames().get(thread))
    except BaseException as error:
        raised = error
        carrier = type("Alarm", (BaseException,), {"__new__": lambda _: raised})  # Python takes only a class here.
        with _firing:
            if not threading.current_thread().finished.is_set():  # type: ignore[attr-defined]
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(carrier))

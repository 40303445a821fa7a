"""Work in the background."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any


def in_background(work: Callable[[], Any]) -> concurrent.futures.Future:
    """Runs in a daemon thread, so that work that hangs cannot keep the process from ending."""
    future: concurrent.futures.Future = concurrent.futures.Future()
    future.set_running_or_notify_cancel()  # A thread cannot be cancelled.

    def run() -> None:
        nonlocal work
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            del work  # It may hold large arrays, which should be free by the time that the caller goes on.
            future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    return future


def side_by_side(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Calls `work` on each item, in a thread each. Once all have ended, gives the results or raises the first error."""
    calls = [in_background(functools.partial(work, item)) for item in items]
    concurrent.futures.wait(calls)
    return [call.result() for call in calls]

"""Turns SIGTERM and Ctrl-C into a request to stop after the current step."""

import signal
import threading
from typing import Any

from jaxrlhf.runtime import hosts


class StopRequest:
    """While it is entered, the first signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._received = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = True

    def on_any_host(self) -> bool:
        return any(hosts.gather(self._received))

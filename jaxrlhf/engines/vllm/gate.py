"""Keeps requests away from servers whose weights are changing."""

import contextlib
import threading
import time
from collections.abc import Iterator

from jaxrlhf.errors import RunError


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._version: int | None = None  # None while it is closed.
        self._has_ended = False
        self._in_flight = 0
        self._busy_seconds = 0.0
        self._counted_at = 0.0

    @contextlib.contextmanager
    def passing(self) -> Iterator[int]:
        """Waits until it is open, and gives the version of the weights, which holds to the end of the block."""
        with self._changed:
            self._changed.wait_for(lambda: self._version is not None or self._has_ended)
            if self._version is None:
                raise RunError("The run has ended.")
            version = self._version
            self._count(1)
        try:
            yield version
        finally:
            self._count(-1)

    def open(self, version: int) -> None:
        with self._changed:
            self._version = version
            self._changed.notify_all()

    def close(self, *, for_good: bool = False) -> None:
        with self._changed:
            self._version = None
            self._has_ended |= for_good
            self._changed.notify_all()

    def is_clear(self, seconds: float = 0) -> bool:
        """Whether no request is in flight. It waits up to `seconds` for that."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._in_flight, seconds)

    @property
    def busy_seconds(self) -> float:
        self._count(0)
        return self._busy_seconds

    def _count(self, change: int) -> None:
        with self._changed:
            now = time.perf_counter()
            if self._in_flight:
                self._busy_seconds += now - self._counted_at
            self._counted_at = now
            self._in_flight += change
            if not self._in_flight:
                self._changed.notify_all()

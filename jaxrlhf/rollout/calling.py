"""Calls tools and the methods of environments, with limits on their time and on how many run at once."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from jaxrlhf.runtime.home_thread import HomeThread
from jaxrlhf.runtime.runner import Call


class EnvironmentFailed(Exception):
    """A failure that is not the model's doing, so its episode gets no score."""


class Caller:
    def __init__(self, timeout: float, slots: asyncio.Semaphore, home: HomeThread | None = None) -> None:
        self._timeout = timeout
        self._slots = slots
        self._home = home
        self.calls: list[Call] = []

    async def __call__(self, fn: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Raises what the function raises, or `runner.TimedOut`."""
        async with self._slots:
            call = Call(functools.partial(fn, *arguments, **keywords), self._timeout, home=self._home)
            self.calls.append(call)
            value, error = await call.wait()
        if error is None:
            return value
        if isinstance(error, Exception):
            raise error
        what = "it tried to exit" if isinstance(error, SystemExit | KeyboardInterrupt) else "it was stopped"
        raise RuntimeError(f"{what} ({error!r})").with_traceback(error.__traceback__)

"""Calls the user's tools and environments, plain or async, so many at a time and each under a time limit."""

import asyncio
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from jaxrlhf.rewards.watchdog import watchdog
from jaxrlhf.threads import in_background


class TimedOut(Exception):
    pass


class EnvironmentFailed(Exception):
    """Not the model's doing, so its episode gets no score."""


def start(coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process: the clients and locks that a tool keeps are tied to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Caller:
    def __init__(self, timeout: float, concurrency: int) -> None:
        self.timeout, self._free = timeout, asyncio.Semaphore(concurrency)

    async def __call__(self, fn: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """A plain function runs in a thread, which is left behind if it outlasts the limit."""

        def in_thread() -> tuple[Any, BaseException | None]:
            try:
                with watchdog.watching("", self.timeout):
                    return fn(*arguments, **keywords), None
            except BaseException as error:  # A future cannot carry every kind.
                return None, error

        async with self._free:
            try:
                async with asyncio.timeout(self.timeout) as limit:
                    if inspect.iscoroutinefunction(fn):
                        return await fn(*arguments, **keywords)
                    result, error = await asyncio.wrap_future(in_background(in_thread))
                    if error:
                        raise error
                    return await result if inspect.isawaitable(result) else result
            except TimeoutError as error:
                raise TimedOut(f"no answer within {self.timeout:g} s") if limit.expired() else error from None
            except (SystemExit, KeyboardInterrupt) as error:  # It would end the event loop.
                raise RuntimeError(f"it tried to exit ({error!r})") from error

"""Calls a reward function in a thread of this process, under a time limit."""

import asyncio
import concurrent.futures
import inspect
import sys
import threading
import traceback
from typing import Any

from jaxrlhf import config
from jaxrlhf.rewards.keywords import CallLog
from jaxrlhf.rewards.watchdog import watchdog
from jaxrlhf.threads import in_background
from jaxrlhf.user_code import exception_in_words, is_library_file, own_lines


class CallFailed(Exception):
    """Its message goes on from "The reward NAME"."""

    def __init__(self, what: str, *, is_timeout: bool = False) -> None:
        super().__init__(what)
        self.is_timeout = is_timeout

    @classmethod
    def by_timeout(cls, seconds: float, place: str) -> "CallFailed":
        what = f"did not answer within {seconds:g} s (RewardFunction.timeout)"
        return cls(what + (f", and was at {place}" if place else ""), is_timeout=True)


class ThreadCaller:
    """A thread cannot be ended, so one that outlasts its limit is left behind."""

    width = 1  # A function that keeps state does not expect two calls at once.

    def __init__(self, name: str, options: config.RewardFunction) -> None:
        self._name, self._fn, self._timeout = name, options.fn, options.timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = 0

    def call(self, keywords: dict[str, Any], log: CallLog) -> Any:
        thread, awaited = [], []

        def work() -> Any:
            thread.append(threading.get_ident())
            with watchdog.watching(self._name, self._timeout):
                if not inspect.isawaitable(result := self._fn(**keywords)):
                    return result
                awaited.append((result, asyncio.run_coroutine_threadsafe(_settled(result), self._event_loop())))
                value, error = awaited[0][1].result()
                if error:
                    raise error
                return value

        call = in_background(work)
        if not concurrent.futures.wait([call], self._timeout).done:
            place = self._place_of_coroutine(awaited[0][0]) if awaited else own_lines(_stack_of(*thread))
            for _, future in awaited:
                future.cancel()
            raise CallFailed.by_timeout(self._timeout, place)
        if error := call.exception():
            raise CallFailed(f"raised {exception_in_words(error)}") from error
        return call.result()

    def close(self) -> None:
        """The event loop stays, as the function may keep clients that are tied to it for a later run."""

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:  # One for all steps: clients and locks that the function keeps are tied to their loop.
            self._loop = asyncio.new_event_loop()
            (thread := threading.Thread(target=self._loop.run_forever, daemon=True)).start()
            self._loop_thread = thread.ident or 0
        return self._loop

    def _place_of_coroutine(self, coroutine: Any) -> str:
        """Where it blocks the loop, or else where it waits."""
        stack = _stack_of(self._loop_thread)
        if all(is_library_file(frame.filename) for frame in stack):
            stack = []
            while frame := getattr(coroutine, "cr_frame", None):
                stack += traceback.extract_stack(frame, limit=1)
                coroutine = coroutine.cr_await
        return own_lines(stack)


async def _settled(awaitable: Any) -> tuple[Any, BaseException | None]:
    """A `sys.exit` in a task would end the event loop."""
    try:
        return await awaitable, None
    except SystemExit as error:
        return None, error


def _stack_of(thread: int = 0) -> list[traceback.FrameSummary]:
    frame = sys._current_frames().get(thread)
    return list(traceback.extract_stack(frame)) if frame else []

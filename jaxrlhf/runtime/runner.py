"""Calls users' code: rewards, tools, environments and agents.

A plain function runs in a thread, and all async ones on one event loop. A call has an outcome by its time
limit whatever the code does, and any exception is only an outcome.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from jaxrlhf.runtime import alarms, signals
from jaxrlhf.runtime.event_loop import EventLoop, current_call
from jaxrlhf.runtime.home_thread import HomeThread
from jaxrlhf.runtime.watchdog import Watchdog
from jaxrlhf.user_code import own_lines

_TICK = 0.05  # Seconds between looks at the calls.
_LONGEST_TICK = 1.0  # A longer pause, as when the process is suspended, counts only this much against a limit.
_SECONDS_AFTER_SIGNAL = 10  # For which a call may keep the main thread from saving.
_INTERRUPT = signal.SIGURG  # It does nothing where no handler is set.

# "own_or_main": where the function sets an alarm, the call ends with `NeedsMainThread`.
Thread = Literal["own", "own_or_main", "main"]


class TimedOut(Exception):
    def __init__(self, seconds: float, stack: list[traceback.FrameSummary], has_blocked: bool) -> None:
        super().__init__(f"no answer within {seconds:g} s")
        self.has_blocked = has_blocked  # Whether the call was blocking the event loop.
        self._stack = stack

    @property
    def place(self) -> str:
        return own_lines(self._stack)


class NeedsMainThread(BaseException):
    """Only in the main thread does an alarm interrupt native code, such as the `9**9**9` in a model's answer."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Call:
    """Starts at once. At its limit a task is cancelled, and a thread, which cannot be ended, is left behind."""

    def __init__(
        self, work: Callable[[], Any], timeout: float, thread: Thread = "own", home: HomeThread | None = None
    ) -> None:
        """With a `home`, a plain function runs there if it is free."""
        self.outcome: Future[Outcome] = _running_future()  # Done by the time limit.
        self.ended: Future[Outcome] = _running_future()  # Done when the code has really stopped, if ever.
        self.timeout = timeout
        self._work = work
        self._thread = thread
        self._seconds = -_TICK  # Its first tick began before it did.
        self._pauses = 0
        self._thread_id: int | None = None
        self._awaitable: Any = None
        self._task: asyncio.Task | None = None
        _runner.add(self)
        if inspect.iscoroutinefunction(work):
            self._run()  # It only makes the coroutine.
        elif thread == "main":
            _runner.for_main_thread.put(self)
        elif not (home and home.take(self._run, self.ended)):  # `take` starts it, if it returns True.
            threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        self._settle(Outcome(error=asyncio.CancelledError()))
        _runner.loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    async def wait(self) -> Outcome:
        """Cancelling the wait cancels the call."""
        try:
            return await asyncio.wrap_future(self.outcome)
        except asyncio.CancelledError:
            self.cancel()
            raise

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While it waits for us, no time counts against it. Only the event loop may call this."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def renew(self) -> None:
        """Gives it its whole limit again."""
        self._seconds = -_TICK

    def _run(self) -> None:
        self._thread_id = threading.get_ident()
        context = contextvars.copy_context()
        context.run(current_call.set, self)
        try:
            value = context.run(self._work)
        except BaseException as error:
            self._end(Outcome(error=error))
            return
        if inspect.isawaitable(value):
            self._awaitable = value
            context.run(start, self._await())
        else:
            self._end(Outcome(value))

    async def _await(self) -> None:
        self._task = asyncio.current_task()
        if self._task and self.outcome.done():
            self._task.cancel()
        try:
            self._end(Outcome(await self._awaitable))
        except BaseException as error:
            self._end(Outcome(error=error))

    def _end(self, outcome: Outcome) -> None:
        _runner.calls.discard(self)
        self.ended.set_result(outcome)
        self._settle(outcome)

    def _settle(self, outcome: Outcome) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # The first one holds.
            self.outcome.set_result(outcome)

    def _time_out(self) -> None:
        if not self.outcome.done():
            self._settle(Outcome(error=TimedOut(self.timeout, self._stack(), self._holds_loop)))
            self.cancel()

    @property
    def _holds_loop(self) -> bool:
        step = _runner.loop.step
        return step is not None and step.call is self

    def _stack(self) -> list[traceback.FrameSummary]:
        """Where it runs, or else where it waits."""
        thread_id = self._thread_id
        if self._awaitable is not None:
            thread_id = _runner.loop.thread.ident if self._holds_loop else None
        frame = sys._current_frames().get(thread_id or 0)
        if frame:
            return traceback.extract_stack(frame)
        stack: list[traceback.FrameSummary] = []
        coroutine = self._awaitable
        while True:
            frame = getattr(coroutine, "cr_frame", None)  # Read once, as the coroutine may end in another thread.
            if frame is None:
                return stack
            stack += traceback.extract_stack(frame, limit=1)
            coroutine = coroutine.cr_await


class _Runner:
    """There is one for the process, as the clients and locks that users keep stay tied to its event loop."""

    def __init__(self) -> None:
        self.calls: set[Call] = set()  # Those that have not ended.
        self.for_main_thread: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self.in_main_thread: Call | None = None
        self.is_running = False
        self.watchdog: Watchdog | None = None  # During a run in the main thread.
        self._loop: EventLoop | None = None
        self._lock = threading.RLock()

    @property
    def loop(self) -> EventLoop:
        return self._loop or self._start()

    def add(self, call: Call) -> None:
        self._start()
        self.calls.add(call)
        self._beat()

    def _start(self) -> EventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = EventLoop()
                threading.Thread(target=self._keep_time, daemon=True).start()
        return self._loop

    def _keep_time(self) -> None:
        while True:
            before = time.monotonic()
            time.sleep(_TICK)
            self._tick(min(time.monotonic() - before, _LONGEST_TICK))
            self._beat()

    def _tick(self, seconds: float) -> None:
        """While a task blocks the loop, the time counts against its own call, and against no other async one."""
        step = self.loop.step
        blocker = step if step and step.seconds else None
        if step:
            step.seconds += seconds
        for call in self.calls.copy():
            is_held_up = call._awaitable is not None and blocker and blocker.call is not call
            if call._thread_id and not (is_held_up or call._pauses):
                call._seconds += seconds
            if call._seconds >= call.timeout:
                call._time_out()
        if blocker and blocker.call and blocker.seconds >= blocker.call.timeout + _TICK:
            blocker.call._time_out()
            self.loop.abandon(blocker)
        in_main = self.in_main_thread
        if in_main and (in_main.outcome.done() or signals.seconds_since_signal() > _SECONDS_AFTER_SIGNAL):
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _beat(self) -> None:
        with self._lock:  # An older beat must not overtake the one for a new call.
            if self.watchdog:
                self.watchdog.beat(min((call.timeout for call in self.calls.copy()), default=0))


_runner = _Runner()


def start(coroutine: Coroutine[Any, Any, Any]) -> Future:
    """Runs a coroutine of our own on the loop, without a limit."""
    return asyncio.run_coroutine_threadsafe(coroutine, _runner.loop)


def call_soon(fn: Callable[..., Any], *arguments: Any) -> None:
    """Has the loop call a quick function of our own. It makes such calls in order."""
    _runner.loop.call_soon_threadsafe(fn, *arguments)


def wait(
    futures: Collection[Future], seconds: float = _TICK, until: str = concurrent.futures.ALL_COMPLETED
) -> tuple[set[Future], set[Future]]:
    """As `concurrent.futures.wait`. The main thread first makes the calls that are left for it."""
    while threading.current_thread() is threading.main_thread() and not _runner.for_main_thread.empty():
        _run_in_main_thread(_runner.for_main_thread.get())
    return concurrent.futures.wait(futures, seconds, until)


def result_of(future: Future) -> Any:
    while not future.done():
        wait([future])
    return future.result()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Within it, alarms work in all threads, and code that keeps the interpreter lock ends the process. It may nest."""
    if _runner.is_running:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(alarms.in_all_threads(_before_alarm))
        if threading.current_thread() is threading.main_thread():
            _runner.watchdog = stack.enter_context(contextlib.closing(Watchdog()))
        _runner.is_running = True
        try:
            yield
        finally:
            _runner.is_running = False
            with _runner._lock:
                _runner.watchdog = None
            _runner.calls.difference_update(call for call in _runner.calls.copy() if call.outcome.done())
            while not _runner.for_main_thread.empty():
                _runner.for_main_thread.get()._end(Outcome(error=asyncio.CancelledError()))


def _before_alarm() -> None:
    call = current_call.get()
    if call and call._thread == "own_or_main" and call._awaitable is None and _runner.watchdog:
        call._settle(Outcome(error=NeedsMainThread()))  # The function may catch every exception.
        raise NeedsMainThread


def _run_in_main_thread(call: Call) -> None:
    def interrupt(*_: Any) -> None:
        if current_call.get() is call:  # Never in our own code around it.
            raise asyncio.CancelledError

    handlers = {number: signal.getsignal(number) for number in (_INTERRUPT, signal.SIGALRM)}
    signal.signal(_INTERRUPT, interrupt)
    _runner.in_main_thread = call
    try:
        call._run()
    finally:
        _runner.in_main_thread = None
        signal.alarm(0)  # One that it has left set would go off in the trainer.
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _running_future() -> Future:
    future: Future = Future()
    future.set_running_or_notify_cancel()  # So that no one who waits for it can cancel it.
    return future

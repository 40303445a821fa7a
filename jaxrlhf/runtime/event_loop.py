"""The one event loop for users' code. It knows whose task is running, and can go on without a task that blocks it."""

import asyncio
import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Coroutine
from typing import Any

current_call: contextvars.ContextVar[Any] = contextvars.ContextVar("call", default=None)  # Child tasks inherit it.


@dataclasses.dataclass
class TaskStep:
    """A task's work from one `await` to the next, during which no other task runs."""

    task: asyncio.Task | None
    call: Any
    seconds: float = 0.0


class EventLoop(asyncio.SelectorEventLoop):
    """Runs in a daemon thread from when it is made."""

    def __init__(self) -> None:
        super().__init__()
        self.step: TaskStep | None = None
        self._step_lock = threading.Lock()
        self._start_thread()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task:
        return super().create_task(_Observed(coro, self) if asyncio.iscoroutine(coro) else coro, **options)

    def abandon(self, step: TaskStep) -> None:
        """Leaves the thread to this step. The other tasks, and all that is tied to the loop, go on in a new one."""
        with self._step_lock:
            if self.step is step:
                self.step = None
                # asyncio has no public way to do this. From Python 3.14 on, the running task is kept by thread.
                with contextlib.suppress(RuntimeError):
                    asyncio.tasks._leave_task(self, step.task)  # type: ignore[arg-type]
                self._thread_id = None
                self._start_thread()

    def run_step(self, coroutine: Coroutine, resume: Callable[..., Any], *arguments: Any) -> Any:
        self.step = TaskStep(asyncio.current_task(self), current_call.get())
        try:
            return resume(*arguments)
        finally:
            with self._step_lock:
                is_abandoned = threading.current_thread() is not self.thread
                if not is_abandoned:
                    self.step = None
            if is_abandoned:
                with contextlib.suppress(BaseException):
                    coroutine.close()  # It lets go of its locks.
                self.call_soon_threadsafe(lambda: None)  # Wakes the loop for those who wait for them.
                threading.Event().wait()  # To return would be to run the loop in two threads.

    def _start_thread(self) -> None:
        self.thread = threading.Thread(target=self._keep_running, daemon=True)
        self.thread.start()

    def _keep_running(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a task, which hands it on to its parent.
                self.run_forever()


class _Observed(Coroutine):
    """A task's coroutine, whose steps go through the loop's `run_step`."""

    def __init__(self, coroutine: Any, loop: EventLoop) -> None:
        self._coroutine = coroutine
        self._loop = loop

    def send(self, value: Any) -> Any:
        return self._loop.run_step(self._coroutine, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._loop.run_step(self._coroutine, self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # anyio and debuggers read its frame.

"""Calls a reward function in worker processes, which a time limit can end whatever they are doing."""

import contextlib
import io
import marshal
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path
from typing import Any
from unittest import mock

import cloudpickle
import psutil

from jaxrlhf import config
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.rewards import worker_process
from jaxrlhf.rewards.keywords import CallLog
from jaxrlhf.rewards.scores import CallFailed
from jaxrlhf.runtime.signals import stop_requested
from jaxrlhf.user_code import is_library_file, own_lines

_MOST_WORKERS = 16  # Each has its own copy of what the function imports.
_SECONDS_TO_START = 600
_starting = threading.Lock()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name, which errors should show.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class WorkerPool:
    """Workers start when they are first needed, and stay. Up to `width` threads may call at once."""

    def __init__(self, name: str, options: config.RewardFunction) -> None:
        self._name = name
        self._timeout = options.timeout
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.width = options.workers or min(cores, _MOST_WORKERS)
        pickled = io.BytesIO()
        try:
            _Pickler(pickled).dump(options.fn)
        except Exception as error:
            raise self._cannot_isolate(f"{type(error).__name__}: {error}") from error
        self._function = (_users_sources(), pickled.getvalue())
        self._idle: list[_Worker] = []
        self._all: set[_Worker] = set()
        self._is_closed = False

    def call(self, keywords: dict[str, Any], log: CallLog) -> Any:
        """Some keywords may write to `log`, so the worker sends its copy of that back."""
        worker = self._take()
        try:
            problem, answer = worker.run(self._timeout, worker_process.call, keywords, log)
        except CallFailed:
            self._end(worker)
            raise
        self._idle.append(worker)
        if problem:
            raise CallFailed(f"raised {problem}")
        result, log.metrics, log.extra = answer
        return result

    def close(self) -> None:
        with _starting:
            self._is_closed = True
        for worker in list(self._all):
            self._end(worker)

    def _take(self) -> "_Worker":
        with _starting:
            if self._is_closed:
                raise Interrupted("The run has ended.")
            if self._idle:
                return self._idle.pop()
            worker = _Worker()
            self._all.add(worker)
        try:
            problem = worker.run(_SECONDS_TO_START, worker_process.load, *self._function)
        except CallFailed as failure:
            problem = f"it {failure}"
        if problem:
            self._end(worker)
            if stop_requested():  # Ctrl-C reaches a worker until it has its own session.
                raise Interrupted("The run is stopping.")
            raise self._cannot_isolate(problem)
        return worker

    def _end(self, worker: "_Worker") -> None:
        self._all.discard(worker)
        worker.kill()

    def _cannot_isolate(self, problem: str) -> UserError:
        return UserError(
            f"The reward {self._name} cannot be copied to a worker process ({problem}). Define it at the top level of "
            "the config file or of a module, and make its clients and locks there or inside it. Or turn off `isolate`."
        )


def _users_sources() -> dict[str, tuple[str, bytes]]:
    """The file and present text of each of the user's modules, so that a later worker cannot pick up an edit."""
    sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name != "__main__" and not is_library_file(file):
            with contextlib.suppress(OSError):
                sources[name] = file, Path(file).read_bytes()
    return sources


class _Context(SpawnContext):
    """Keeps the process that an executor makes with it."""

    def Process(self, **options: Any) -> Any:  # type: ignore[override]
        self.process: Any = SpawnProcess(**options)
        return self.process


def _start_resource_tracker() -> None:
    """Starts it with SIGHUP blocked.

    Otherwise a closed terminal would end it while the run saves, and its successor would print tracebacks.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})  # A new process inherits this.
    try:
        resource_tracker.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Worker:
    """An executor of one process, since a process that dies takes its whole executor with it."""

    def __init__(self) -> None:
        self._stacks, stacks = multiprocessing.Pipe(duplex=False)
        context = _Context()
        with (
            # A fork would copy a process that is full of JAX's threads. A spawn runs the user's main script again,
            # unless that has this name. Its resource tracker cleans up after a killed run, and need not warn of it.
            mock.patch.object(sys.modules["__main__"], "__spec__", ModuleSpec("__main__", None), create=True),
            mock.patch.object(sys, "warnoptions", [*sys.warnoptions, "ignore:resource_tracker"]),
            stacks,
        ):
            _start_resource_tracker()
            self._executor = ProcessPoolExecutor(1, context, worker_process.start, (stacks,))
            self._executor.submit(int)  # The first call starts the process.
        self._process = context.process

    def run(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function in the worker. After a `CallFailed`, the worker cannot be used again."""
        try:
            return self._executor.submit(function, *arguments).result(min(seconds, 1e6))
        except TimeoutError:
            raise CallFailed.by_timeout(seconds, self._place()) from None
        except BrokenProcessPool:
            self._executor.shutdown()
            status = self._process.exitcode or 0
            ending = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
            raise CallFailed(f"ended its worker process ({ending})") from None

    def kill(self) -> None:
        """Kills it and all that it has started, even outside its process group, or the executor would wait for them."""
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._executor.shutdown(wait=False)

    def _place(self) -> str:
        """Where the function is now. faulthandler tells that even while the function keeps the interpreter lock."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, worker_process.DUMP_SIGNAL)
        dump = b""
        while b"worker_process.py" not in dump and self._stacks.poll(1):
            more = os.read(self._stacks.fileno(), 1 << 16)
            if not more:
                break
            dump += more
        inner_calls = dump.decode(errors="replace").split("worker_process")[0]  # The innermost call comes first.
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', inner_calls)
        return own_lines(traceback.FrameSummary(file, int(line), name) for file, line, name in frames[::-1])

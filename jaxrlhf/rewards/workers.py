"""Calls a reward function in worker processes, which a time limit can end whatever they are doing."""

import contextlib
import io
import json
import marshal
import multiprocessing
import os
import re
import select
import signal
import subprocess
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import Any

import cloudpickle

from jaxrlhf import config
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.rewards.keywords import CallLog
from jaxrlhf.rewards.scores import CallFailed
from jaxrlhf.rewards.worker_process import DUMP_SIGNAL
from jaxrlhf.user_code import is_library_file, own_lines

_MOST_WORKERS = 16  # Each has its own copy of what the function imports.
_SECONDS_TO_START = 600
# `multiprocessing` would run the user's main script again, or else fork a process that is full of JAX's threads.
_BOOTSTRAP = (
    "import json, sys; sys.path[:], *pipes = json.loads(sys.argv.pop()); "
    "from jaxrlhf.rewards.worker_process import main; main(*pipes)"
)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name, which errors should show.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class WorkerPool:
    """Workers start when they are first needed, and stay. Up to `width` threads may call at once."""

    def __init__(self, name: str, options: config.RewardFunction) -> None:
        self._name, self._timeout = name, options.timeout
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.width = options.workers or min(cores, _MOST_WORKERS)
        try:
            _Pickler(function := io.BytesIO()).dump(options.fn)
        except Exception as error:
            raise self._cannot_isolate(f"{type(error).__name__}: {error}") from error
        self._greeting = (_users_sources(), function.getvalue())
        self._idle: list[_Worker] = []
        self._all: set[_Worker] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def call(self, keywords: dict[str, Any], log: CallLog) -> Any:
        """Some keywords may write to `log`, so the worker sends its copy of that back."""
        worker = self._take()
        try:
            has_answered, answer = worker.ask((keywords, log), self._timeout)
        except CallFailed:
            self._end(worker)
            raise
        with self._lock:
            self._idle.append(worker)
        if not has_answered:
            raise CallFailed(f"raised {answer}")
        result, log.metrics, log.extra = answer
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._idle = True, []
            workers = list(self._all)
        for worker in workers:
            self._end(worker)

    def _take(self) -> "_Worker":
        with self._lock:
            if self._is_closed:
                raise Interrupted("The run has ended.")
            if self._idle:
                return self._idle.pop()
            self._all.add(worker := _Worker())
        try:
            is_ready, problem = worker.ask(self._greeting, _SECONDS_TO_START)
        except CallFailed as failure:
            is_ready, problem = False, f"it {failure}"
        if not is_ready:
            self._end(worker)
            raise self._cannot_isolate(problem)
        return worker

    def _end(self, worker: "_Worker") -> None:
        with self._lock:
            if worker not in self._all:
                return
            self._all.remove(worker)
        worker.kill()

    def _cannot_isolate(self, problem: str) -> UserError:
        return UserError(
            f"The reward {self._name} cannot be copied to a worker process ({problem}). Define it at the top level of "
            "the config file or of a module, and make its clients and locks there or inside it. Or turn off `isolate`."
        )


def _users_sources() -> dict[str, tuple[str, bytes]]:
    """Their modules as they are now, so that a worker which starts later cannot pick up an edit."""
    sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name != "__main__" and not is_library_file(file):
            with contextlib.suppress(OSError):
                sources[name] = file, Path(file).read_bytes()
    return sources


class _Worker:
    """It leads a session of its own. So Ctrl-C reaches neither it nor its children, and one kill ends them all."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = os.pipe()
        self._stacks, stacks = os.pipe()
        pipes = [theirs.fileno(), lifeline, stacks]
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, json.dumps([list(map(str, sys.path)), *pipes])],
            stdin=subprocess.DEVNULL,
            pass_fds=pipes,
            start_new_session=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},  # The accelerators are the trainer's.
        )
        theirs.close()
        os.close(lifeline)
        os.close(stacks)

    def ask(self, message: Any, seconds: float) -> tuple[bool, Any]:
        """Whether all went well, and the result or the exception in words. After a `CallFailed` it is of no use."""
        try:
            self._connection.send(message)
            if self._connection.poll(min(seconds, 1e6)):
                return self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            status = self._process.returncode or 0
            ending = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
            raise CallFailed(f"ended its worker process ({ending})") from None
        raise CallFailed.by_timeout(seconds, self._place())

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._lifeline)
        os.close(self._stacks)

    def _place(self) -> str:
        """Asks faulthandler in the worker, which answers even while the function keeps the interpreter lock."""
        self._process.send_signal(DUMP_SIGNAL)
        dump = b""
        while b"worker_process.py" not in dump and select.select([self._stacks], [], [], 1)[0]:
            if not (more := os.read(self._stacks, 1 << 16)):
                break
            dump += more
        frames = re.findall(
            r'File "(.*)", line (\d+) in (.*)', dump.decode(errors="replace").split("worker_process")[0]
        )
        return own_lines(traceback.FrameSummary(file, int(line), name) for file, line, name in frames[::-1])

"""What runs in a worker: the reward function, in the main thread, where signal alarms work."""

import asyncio
import faulthandler
import importlib.abc
import importlib.util
import inspect
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxrlhf.user_code import exception_in_words

DUMP_SIGNAL = signal.SIGVTALRM  # Makes a worker write its stack, for which it needs no interpreter lock.
_function: Callable[..., Any]
_loop: asyncio.AbstractEventLoop  # One for all calls: clients and locks that the function keeps are tied to it.


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports the user's modules, config files among them, from the text that the trainer has sent."""

    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self._files = {name: file for name, (file, _) in sources.items()}
        self._texts = dict(sources.values())  # By file.

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file, loader=self) if file else None

    def get_filename(self, name: str) -> str:
        return self._files[name]

    def get_data(self, path: str) -> bytes:
        return self._texts[path] if path in self._texts else Path(path).read_bytes()


def start(stacks: multiprocessing.connection.Connection) -> None:
    os.setsid()  # So Ctrl-C reaches neither it nor its children, and one kill ends them all.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ["JAX_PLATFORMS"] = "cpu"  # The accelerators are the trainer's.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    multiprocessing.set_start_method(None, force=True)  # The function's own processes start as they do anywhere.
    faulthandler.register(DUMP_SIGNAL, stacks.fileno(), all_threads=False)
    # A process of its own waits for the trainer to go, as a stuck function would keep a thread from noticing.
    trainer = multiprocessing.parent_process()
    assert trainer
    subprocess.Popen("trap '' TERM; read _; kill -s KILL 0", shell=True, stdin=trainer.sentinel)


def load(sources: dict[str, tuple[str, bytes]], pickled: bytes) -> str | None:
    """Unpickles the function. Gives the exception in words, if there is one."""
    global _function, _loop
    sys.meta_path.insert(0, _SourceImporter(sources))
    try:
        _function = pickle.loads(pickled)
    except BaseException as error:
        return exception_in_words(error)
    _loop = asyncio.new_event_loop()
    return None


def call(keywords: dict[str, Any], log: Any) -> tuple[str | None, Any]:
    """Gives the exception in words, or else the result and what was logged."""
    try:
        result = _function(**keywords)
        if inspect.isawaitable(result):
            result = _loop.run_until_complete(result)
        return None, (_plain(result), log.metrics, log.extra)
    except BaseException as error:
        return exception_in_words(error), None


def _plain(value: Any) -> Any:
    """The result in built-in types, so that the trainer never has to import or run anything to read it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, int | float):
        return float(value)
    return None if value is None else str(value)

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
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrlhf.user_code import exception_in_words

DUMP_SIGNAL = signal.SIGVTALRM  # Makes a worker write its stack, for which it needs no interpreter lock.


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports the user's modules, config files among them, from the text that the trainer has sent."""

    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self._files, self._texts = {name: file for name, (file, _) in sources.items()}, dict(sources.values())

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        file = self._files.get(name)
        return file and importlib.util.spec_from_file_location(name, file, loader=self)

    def get_filename(self, name: str) -> str:
        return self._files[name]

    def get_data(self, path: str) -> bytes:
        return self._texts[path] if path in self._texts else Path(path).read_bytes()


def main(socket: int, lifeline: int, stacks: int) -> None:
    _end_with_trainer(lifeline, socket)
    for descriptor in (socket, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.register(DUMP_SIGNAL, stacks, all_threads=False)
    connection = multiprocessing.connection.Connection(socket)
    sources, pickled = connection.recv()
    sys.meta_path.insert(0, _SourceImporter(sources))
    try:
        function = pickle.loads(pickled)
    except BaseException as error:
        connection.send((False, exception_in_words(error)))
        return
    connection.send((True, None))
    loop = asyncio.new_event_loop()  # One for all calls: clients and locks that the function keeps are tied to it.
    while True:
        try:
            keywords, log = connection.recv()
        except (EOFError, OSError):
            return
        try:
            result = function(**keywords)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            answer: tuple[bool, Any] = True, (_plain(result), log.metrics, log.extra)
        except BaseException as error:
            answer = False, exception_in_words(error)
        connection.send(answer)


def _end_with_trainer(lifeline: int, socket: int) -> None:
    """A process of its own waits for the trainer to go, as a stuck function would keep a thread from noticing."""
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.close(socket)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _plain(value: Any) -> Any:
    """The trainer is never made to import or run anything in order to read a result."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, int | float):
        return float(value)
    return None if value is None else str(value)

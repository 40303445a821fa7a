"""The project's one logger, and the console that it shares with the progress bar."""

import collections
import contextlib
import errno
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any, cast

from rich.console import Console

from jaxrlhf.redaction import redact

pipe_closed = threading.Event()  # Set once nothing reads the console any more.
# The latest warnings that no run has written to its folder yet. Outside a run, nothing takes them.
unrecorded_warnings: collections.deque[str] = collections.deque(maxlen=100_000)


class _Stderr:
    """Drops what it cannot write: a lost terminal or a full log file must not keep a run from saving."""

    def __getattr__(self, name: str) -> Any:
        # While the progress bar shows, sys.stderr leads back to the console.
        return getattr(getattr(sys.stderr, "rich_proxied_file", sys.stderr), name)

    def write(self, text: str) -> None:
        with self._tolerantly():
            self.__getattr__("write")(text)

    def flush(self) -> None:
        with self._tolerantly():
            self.__getattr__("flush")()

    @contextlib.contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EPIPE:
                pipe_closed.set()
            if error.errno in (errno.EPIPE, errno.EIO):  # The stream is lost for good, and libraries write to it too.
                ours = self.fileno()
                same_file = [other for other in (1, 2) if os.path.sameopenfile(other, ours)]
                discard_output(*same_file, ours)


def discard_output(*descriptors: int) -> None:
    with open(os.devnull, "w") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)


console = Console(file=cast(IO[str], _Stderr()), highlight=False, markup=False, emoji=False, force_jupyter=False)
logger = logging.getLogger("jaxrlhf")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model or a file cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def on_one_line(text: str) -> str:
    """Escapes line breaks and tabs too, so that a name from a user or a model cannot start a line of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def show(text: str, style: str | None = None) -> None:
    """Prints on the console, without secrets."""
    console.print(printable(redact(text)), style=style, soft_wrap=True)


def _remove_secrets(record: logging.LogRecord) -> bool:
    record.msg = redact(record.getMessage())
    record.args = None
    return True


def _note_warning(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        unrecorded_warnings.append(record.getMessage())
    return True


# On the loggers, so that it holds for a calling program's handlers too. httpx logs each request's URL.
logger.addFilter(_remove_secrets)
logger.addFilter(_note_warning)
logging.getLogger("httpx").addFilter(_remove_secrets)


def mute_orbax(*phrases: str) -> None:
    """Drops Orbax's warnings about what we do on purpose. Call it after importing Orbax, which makes that logger."""
    logging.getLogger("absl").addFilter(lambda record: not any(phrase in str(record.msg) for phrase in phrases))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show(f"Warning: {record.getMessage()}", "yellow")
        else:
            show(record.getMessage())


def log_to_console() -> None:
    """Shows the log on stderr, unless the calling program has given the logger a handler of its own."""
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False

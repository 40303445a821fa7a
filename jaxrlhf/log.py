"""The project's one logger, and the console that it shares with the progress bar."""

import logging
import re

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
logger = logging.getLogger("jaxrlhf")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model or a file cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def mute_orbax(*phrases: str) -> None:
    """Drops Orbax's warnings about what we do on purpose. Call it after importing Orbax, which makes that logger."""
    logging.getLogger("absl").addFilter(lambda record: not any(phrase in str(record.msg) for phrase in phrases))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = printable(("Warning: " if is_warning else "") + record.getMessage())
        console.print(text, style="yellow" if is_warning else None, soft_wrap=True)


def log_to_console() -> None:
    """Shows the log on stderr, unless the calling program has given the logger a handler of its own."""
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False

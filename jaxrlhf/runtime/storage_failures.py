"""Turns a failed disk or bucket into one message."""

import contextlib
import logging
import re
import sys
import traceback
from collections.abc import Iterator

from jaxrlhf.errors import HostError

_STORING_MODULES = (
    "etils.epath",
    "jaxrlhf.runtime.checkpoints",
    "jaxrlhf.runtime.lock",
    "jaxrlhf.hf.export",
    "jaxrlhf.hf.description",
)


_BUCKET_CLIENTS = ("gcsfs", "aiohttp", "google", "requests")


@contextlib.contextmanager
def explaining_storage_failures() -> Iterator[None]:
    """Turns a full disk, or a bucket that stops answering, into one message."""
    try:
        with _without_orbax_tracebacks():
            yield
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not (_is_from_storage(error) and any(module.startswith(_STORING_MODULES) for module in modules)):
            raise
        cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())  # Without TensorStore's attachments.
        cause = cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}"  # The reason comes last.
        raise HostError(
            f"A disk or bucket has failed ({type(error).__name__}: {cause}). Check its space, this machine's access "
            "and the network, and run the same command again. Finished checkpoints are unharmed."
        ) from error


@contextlib.contextmanager
def _without_orbax_tracebacks() -> Iterator[None]:
    """A failed save is raised by the next one. Until then, each of its threads and pending writes would print it."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and _is_from_storage(record.exc_info[1]))

    def report_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            usual_hook(event)

    logging.getLogger("absl").addFilter(is_news)
    usual_hook, sys.unraisablehook = sys.unraisablehook, report_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = usual_hook
        logging.getLogger("absl").removeFilter(is_news)


def _is_from_storage(error: BaseException | None) -> bool:
    """The clients' errors share no base class, and TensorStore's are plain ValueErrors that begin with a status."""
    if type(error) is ValueError:
        return bool(re.match(r"[A-Z_]+: .*Error (writing|reading|opening)", str(error)))
    return isinstance(error, OSError) or type(error).__module__.partition(".")[0] in _BUCKET_CLIENTS

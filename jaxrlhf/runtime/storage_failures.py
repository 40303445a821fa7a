"""Turns a failed disk or bucket into one message."""

import contextlib
import errno
import functools
import logging
import re
import sys
import traceback
from collections.abc import Iterator

from jaxrlhf.errors import HostError, RunError, UserError

_BUCKET_CLIENTS = ("gcsfs", "aiohttp", "google", "requests")
_FILE_LIBRARIES = ("etils.epath", "gcsfs", "fsspec", "orbax")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO, errno.ESTALE)
# TensorStore's statuses for a store that does not answer. With the others, it has answered with something wrong.
_OUT_OF_REACH = re.compile(r"(UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EX\w+):")


@contextlib.contextmanager
def explaining_storage_failures() -> Iterator[None]:
    """Turns a full disk, or a bucket that stops answering, into one message."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        failure = next(filter(_is_from_storage, _causes(error)), None)
        if failure is None:
            raise
        raise HostError(
            f"A disk or bucket has failed ({summarized(failure)}). Check its space, this machine's access and the "
            "network, and run the same command again."
        ) from error


def is_out_of_reach(error: BaseException) -> bool:
    """Whether a read has failed for a reason that says nothing about what is stored."""
    return any(
        _OUT_OF_REACH.match(str(cause))
        or _is_from_a_bucket_client(cause)
        or (isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError))
        for cause in _causes(error)
    )


def summarized(error: BaseException) -> str:
    text = re.split(r" \[[\w ]+='", str(error))[0]  # Without TensorStore's attachments.
    text = " ".join(text.split())
    if len(text) > 400:
        text = f"{text[:200]} ... {text[-200:]}"  # The reason comes last.
    return f"{type(error).__name__}: {text}"


@functools.cache
def mute_orbax_tracebacks() -> None:
    """A failed save or restore is raised once. Each of its threads and pending tasks would print it too, until exit."""

    def is_news(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return error is None or not any(module.startswith("orbax") for module in _modules_of(error))

    def report_unraisable(event: "sys.UnraisableHookArgs") -> None:
        # Reads that were under way beside a failed one are abandoned, and complain when they are collected.
        is_abandoned = "/orbax/" in getattr(getattr(event.object, "cr_code", None), "co_filename", "")
        if not is_abandoned and str(event.exc_value) != "Event loop is closed":
            usual_hook(event)

    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_news)
    usual_hook = sys.unraisablehook
    sys.unraisablehook = report_unraisable


def _modules_of(error: BaseException) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _is_from_storage(error: BaseException) -> bool:
    """The clients' errors share no base class, and TensorStore's are plain ValueErrors that begin with a status."""
    if type(error) is ValueError:
        return bool(
            re.match(r"[A-Z_]+: .*(Error|Failed) (to )?(writ|read|open)|[A-Z_]+: .*os_error_code", str(error), re.S)
        )
    if type(error).__name__ == "SafetensorError":
        return "os error" in str(error)
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return True
    is_about_a_file = any(module.startswith(_FILE_LIBRARIES) for module in _modules_of(error))
    return is_about_a_file and (isinstance(error, OSError) or _is_from_a_bucket_client(error))


def _is_from_a_bucket_client(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] in _BUCKET_CLIENTS

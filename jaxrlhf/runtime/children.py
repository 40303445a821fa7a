"""Our own helper processes, and whether this process has any others."""

import resource
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any

import psutil

_helpers: list[subprocess.Popen] = []


def start_helper(script: str, *arguments: object, **options: Any) -> subprocess.Popen:
    """Runs a script out of reach of the terminal's signals."""
    command = [sys.executable, "-P", script, *map(str, arguments)]
    helper = subprocess.Popen(command, start_new_session=True, **options)
    _helpers.append(helper)
    return helper


def watch_for_children() -> Callable[[], bool]:
    """Returns a function that tells whether, since this call, there has been a child process other than a helper."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)

    def has_had_any() -> bool:
        living = {child.pid for child in psutil.Process().children()} - {helper.pid for helper in _helpers}
        living.discard(resource_tracker._resource_tracker._pid)  # type: ignore[attr-defined]  # It ignores Ctrl-C.
        return bool(living) or resource.getrusage(resource.RUSAGE_CHILDREN) != ended

    return has_had_any

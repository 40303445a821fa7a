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
    _helpers.append(subprocess.Popen(command, start_new_session=True, **options))
    return _helpers[-1]


def watch_for_children() -> Callable[[], bool]:
    """The function that it gives tells whether there has been another child than a helper, at any time since."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)

    def has_had_any() -> bool:
        living = {child.pid for child in psutil.Process().children()} - {helper.pid for helper in _helpers}
        living.discard(resource_tracker._resource_tracker._pid)  # type: ignore[attr-defined]  # It ignores Ctrl-C.
        return bool(living) or resource.getrusage(resource.RUSAGE_CHILDREN) != ended

    return has_had_any

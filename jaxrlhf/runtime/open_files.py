"""The limit on this process's open files, of which each socket is one."""

import contextlib
import resource

_WANTED = 8192


def raise_open_file_limit() -> int:
    """Raises the usual limit of 1,024 as far as is allowed, and gives the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED:
        wanted = _WANTED if hard < 0 else min(_WANTED, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return _WANTED if soft < 0 else soft

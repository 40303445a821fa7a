"""A user's own code: what tells it from libraries, what its functions take, and where it has failed."""

import functools
import inspect
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.redaction import redact

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen ",
)
_OUR_FOLDER = f"{Path(__file__).parent}/"


def is_library_file(filename: str) -> bool:
    return filename.startswith((*_LIBRARY_FOLDERS, _OUR_FOLDER))


def function_name(fn: Callable[..., Any]) -> str:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return getattr(fn, "__name__", type(fn).__name__)


def accepted_keywords(fn: Callable[..., Any], available: Sequence[str], title: str) -> list[str]:
    """The available keywords that the function names, or all if it takes `**kwargs`. Raises if it needs another."""
    parameters = inspect.signature(fn).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    missing = [name for name, p in named.items() if p.default is p.empty and name not in available]
    if missing:
        raise UserError(f"{title} needs {missing[0]!r}, which is not available. It may take: {', '.join(available)}.")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return [keyword for keyword in available if takes_all or keyword in named]


def own_lines(frames: Iterable[traceback.FrameSummary]) -> str:
    """The user's lines in a stack, innermost first. If it has none, its innermost line."""
    frames = list(frames)
    own = [frame for frame in frames if not is_library_file(frame.filename)] or frames[-1:]
    places = []
    for frame in reversed(own):
        place = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
        places.append(f"{place}: {frame.line}" if frame.line else place)
    if len(places) > 4:
        places = [*places[:3], places[-1]]
    return redact("; called from ".join(places))


def exception_in_words(error: BaseException) -> str:
    place = own_lines(traceback.extract_tb(error.__traceback__))
    return f"{type(error).__name__}: {redact(str(error)):.500} ({place})"

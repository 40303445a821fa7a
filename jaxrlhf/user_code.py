"""Tells a user's own code from that of libraries, ours included."""

import dis
import site
import sysconfig
import traceback
import types
from collections.abc import Iterable
from pathlib import Path

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen ",
)
_OUR_FOLDER = f"{Path(__file__).parent}/"


def is_library_file(filename: str) -> bool:
    return filename.startswith((*_LIBRARY_FOLDERS, _OUR_FOLDER))


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*dis.get_instructions(code), *(instruction for child in inner for instruction in instructions(child))]


def own_lines(frames: Iterable[traceback.FrameSummary]) -> str:
    """The user's lines in a stack, innermost first. If it has none, its innermost line."""
    frames = list(frames)
    own = [frame for frame in frames if not is_library_file(frame.filename)] or frames[-1:]
    places = [f"{f.filename}, line {f.lineno}, in {f.name}" + (f": {f.line}" if f.line else "") for f in own[::-1]]
    return "; called from ".join(places if len(places) <= 4 else [*places[:3], places[-1]])


def exception_in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.500} ({own_lines(traceback.extract_tb(error.__traceback__))})"

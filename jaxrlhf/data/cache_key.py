"""Names prepared data by all that went into it, so that a stale entry is never found."""

import dataclasses
import dis
import functools
import hashlib
import importlib.metadata
import re
import sys
import types
from pathlib import Path
from typing import Any

from jaxrlhf.config import Source
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.log import logger
from jaxrlhf.user_code import is_library_file

# Other modules may read files, the clock or random numbers, or change with no change to the function that uses them.
_PURE_MODULES = re.compile(
    r"_?(ast|base64|builtins|collections|copy|decimal|fractions|functools|hashlib|html|itertools|json|math|operator"
    r"|re|statistics|string|textwrap|typing|unicodedata)"
)
_IMPURE_BUILTINS = {"open", "eval", "exec", "globals", "input", "__import__"}


class _Opaque(Exception):
    """What a function does cannot be told from its code and the values that it refers to."""


def cache_key(source: Source, content_hash: str, tokenizer: Tokenizer, options: tuple[Any, ...]) -> str | None:
    """None if `map_fn` depends on something that cannot be hashed."""
    try:
        map_fn = _canonical(source.map_fn, [])
    except (_Opaque, RecursionError) as error:
        logger.info(f"{source.title} is prepared anew at each start, as its map_fn uses {error}.")
        return None
    # The path is in the key because the stored counts name files. These others do not change the examples.
    settings = dataclasses.replace(
        source, map_fn=None, weight=1.0, max_bad_fraction=0.0, max_long_fraction=0.0, label=None
    )
    parts = (_code_version(), content_hash, tokenizer.fingerprint(), settings, options, map_fn)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@functools.cache
def _code_version() -> str:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    libraries = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    return f"{hashlib.sha256(code).hexdigest()} {libraries} {sys.version_info[:2]}"


def _canonical(value: Any, enclosing: list[types.FunctionType]) -> Any:
    """Plain data that is equal, in any process, only for values that behave alike."""
    canonical = functools.partial(_canonical, enclosing=enclosing)
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes, range):
        return value
    if type(value) in (list, tuple):
        return type(value).__name__, [canonical(item) for item in value]
    if type(value) in (set, frozenset):
        return "set", sorted(ascii(canonical(item)) for item in value)
    if type(value) is dict:
        return "dict", [canonical(item) for item in value.items()]
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, value.flags
    if isinstance(value, functools.partial):
        return "partial", canonical((value.func, value.args, value.keywords))
    if isinstance(value, types.CodeType):
        arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_flags)
        return value.co_code, value.co_exceptiontable, value.co_names, arguments, canonical(value.co_consts)
    if isinstance(value, types.ModuleType):
        return _pure_module(value.__name__)
    if isinstance(value, types.BuiltinFunctionType):
        return value.__qualname__, canonical(value.__self__)
    if isinstance(value, types.FunctionType) and not is_library_file(value.__code__.co_filename):
        return ("recursion", enclosing.index(value)) if value in enclosing else _canonical_function(value, enclosing)
    if isinstance(value, type | types.FunctionType):
        module, name = _pure_module(value.__module__), value.__qualname__
        if getattr(sys.modules.get(module), name, None) is value:  # It was not made at run time.
            return module, name
    raise _Opaque(f"a {type(value).__name__} object")


def _canonical_function(function: types.FunctionType, enclosing: list[types.FunctionType]) -> Any:
    used_globals, imports = {}, []
    for instruction in _instructions(function.__code__):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            imports.append(_pure_module(name))
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if name in function.__globals__:
                used_globals[name] = function.__globals__[name]
            elif name in _IMPURE_BUILTINS:
                raise _Opaque(f"{name}()")
    try:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _Opaque("a variable that is not set yet") from None
    parts = (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure, used_globals)
    return imports, _canonical(parts, [*enclosing, function])


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*dis.get_instructions(code), *(instruction for child in inner for instruction in _instructions(child))]


def _pure_module(module_name: str) -> str:
    if not _PURE_MODULES.fullmatch(module_name.partition(".")[0]):
        raise _Opaque(f"code from the module {module_name}")
    return module_name

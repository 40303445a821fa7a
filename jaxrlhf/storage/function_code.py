"""Digests of a reward function, by which a resume can tell that it has been edited.

It follows the helpers, classes and constants that the function uses, through the user's code and no further.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from jaxrlhf.storage.source_code import (
    assigned_to,
    bytecode,
    canonical,
    definition,
    imported_as,
    is_as_written,
    is_read_by_config,
    parsed,
    source_of,
)
from jaxrlhf.user_code import instructions, is_library_file

_MOST_DEPTH, _MOST_ITEMS = 12, 100
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# By the names that lead from the function to each part, joined with "/":
#   code       {"source": ..., "bytecode 3.11": ...} of functions, and of the statements that set their globals
#   arguments  the numbers that `functools.partial` has bound
#   values     other numbers and strings that it holds. They may be a port or a key, new at each start.
Digests = dict[str, dict[str, Any]]


def digests_of(function: Any) -> Digests:
    walk = _Walk(function)
    walk.visit("", function)
    values = {
        path: value for path, value in walk.values.items() if path.rpartition("/")[2].lstrip("=") not in walk.rebound
    }
    return {"code": walk.code, "arguments": walk.arguments, "values": values}


def edited_parts(old: Digests, new: Digests, kind: str) -> list[str]:
    """Names, where "" is the function itself. What only one side has, such as a client made at first use, is passed."""

    def differ(one: Any, other: Any) -> bool:
        if kind != "code":
            return one != other
        # The source is the better witness: layout changes bytecode a little, and a new Python changes all of it.
        return next((one[form] != other[form] for form in one if form in other), False)

    was, now = old[kind], new[kind]
    paths = {*was, *now} if kind == "arguments" else was.keys() & now.keys()
    return sorted({path.rpartition("/")[2].lstrip("=") for path in paths if differ(was.get(path), now.get(path))})


class _Walk:
    def __init__(self, root: Any) -> None:
        self.code: dict[str, dict[str, str]] = {}
        self.arguments: dict[str, Any] = {}
        self.values: dict[str, str] = {}
        self.rebound: set[str] = set()  # Names that the code assigns to: its state, not its settings.
        self._seen: dict[int, Any] = {}
        while isinstance(root, functools.partial):
            root = root.func
        self._package = _package_of(root)  # An installed package may be the user's too.

    def visit(self, path: str, value: Any) -> None:
        if _is_data(value):
            self.values[path] = _digest(_in_order(value))
            return
        if id(value) in self._seen or path.count("/") > _MOST_DEPTH:
            return
        self._seen[id(value)] = value
        for name, part in self._parts(path, value):
            self.visit(f"{path}/{name}" if name else path, part)

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """An empty name stands for what the value only wraps."""
        if isinstance(value, functools.partial):
            yield "", value.func
            for name, item in (*((f"argument {i}", x) for i, x in enumerate(value.args, 1)), *value.keywords.items()):
                if type(item) in (bool, int, float):
                    self.arguments[f"{path}/{name}"] = repr(item)
                else:
                    yield name, item
        elif isinstance(value, types.MethodType):
            yield from (("", value.__func__), ("self", value.__self__))
        elif isinstance(value, staticmethod | classmethod | property):
            yield "", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(path, value)
        elif isinstance(value, list | tuple | dict) and not _is_data(value):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))[:_MOST_ITEMS]
            yield from ((f"{path.rpartition('/')[2]}[{key!r}]", item) for key, item in items if callable(item))
        elif isinstance(value, type):
            for base in filter(self._is_users, value.__mro__):
                members = ((n, m) for n, m in vars(base).items() if not _is_generated(base, m))
                yield from ((f"{base.__name__}.{n}", m) for n, m in members if n[:2] != "__" or callable(m))
        elif self._is_users(type(value)):
            yield "", type(value)
            yield from list(getattr(value, "__dict__", {}).items())
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", {}):
            yield "", value.__wrapped__

    def _parts_of_function(self, path: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, closure = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not set yet.
                closure[name] = cell.cell_contents
        if is_library_file(code.co_filename) and not self._is_in_package(function.__globals__.get("__name__")):
            yield from ((name, value) for name, value in closure.items() if callable(value))  # A decorator.
            return
        text, used = source_of(code.co_filename, function.__globals__), instructions(code)
        module = parsed(text)
        node = definition(module, code) if is_as_written(code, text) else None
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.code[path] = {"source": _digest(canonical(node))} if node else {}
        self.code[path][f"bytecode {_PYTHON}"] = _digest((bytecode(code), tuple(filter(_is_plain, defaults))))
        if code.co_name not in ("__init__", "__post_init__"):
            self.rebound |= {i.argval for i in used if i.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
        yield from closure.items()
        yield from ((f"default {number}", value) for number, value in enumerate(defaults, 1))
        attributes = [i.argval for i in used if i.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")]
        names = [i.argval for i in used if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        yield from self._globals(path, names, attributes, function.__globals__, module)
        for name in (i.argval for i in used if i.opname == "IMPORT_NAME"):
            yield from self._members(path, name, _imported_if_users(name), attributes)

    def _globals(
        self, path: str, names: list[str], attributes: list[str], namespace: dict[str, Any], module: ast.Module
    ) -> Iterator[tuple[str, Any]]:
        """A constant counts as it is written, so that `START = time.time()` is no edit and `BONUS = 2` is one."""
        names = list(dict.fromkeys(names))
        for name in names:  # It grows.
            if name not in namespace:
                continue
            value, written = namespace[name], assigned_to(name, module)
            if written and _is_constant(name, value, module):
                self.code[f"{path}/={name}"] = {"source": _digest(canonical(written))}
                read = (node.id for one in written for node in ast.walk(one) if isinstance(node, ast.Name))
                names += [other for other in dict.fromkeys(read) if other not in names]
            elif written:
                self.values[f"{path}/={name}"] = _digest(canonical(written))
            for origin, original in imported_as(name, module):
                yield from self._members(path, origin, sys.modules.get(origin), [original])
            if isinstance(value, types.ModuleType):
                yield from self._members(path, name, value, attributes)
            elif not (written and _is_data(value)) or (_is_plain(value) and isinstance(written[-1], ast.Constant)):
                yield name, value  # A notebook's later cell may have set a plain one again.

    def _members(self, path: str, name: str, module: Any, attributes: list[str]) -> Iterator[tuple[str, Any]]:
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and attributes and path.count("/") < _MOST_DEPTH and self._is_users(module):
            tree = parsed(source_of(file, vars(module)))
            inner = self._globals(f"{path}/{name}", attributes, [], vars(module), tree)
            yield from ((f"{name}/{attribute}", part) for attribute, part in inner)

    def _is_users(self, thing: type | types.ModuleType) -> bool:
        name = thing.__module__ if isinstance(thing, type) else thing.__name__
        file = getattr(sys.modules.get(name), "__file__", None)
        is_built_in = name.partition(".")[0] in sys.stdlib_module_names and name != "__main__"
        return not is_built_in and (self._is_in_package(name) or not is_library_file(file or ""))

    def _is_in_package(self, module: str | None) -> bool:
        return (module or "").partition(".")[0] == self._package != "jaxrlhf"


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes, re.Pattern)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _is_data(value: Any, depth: int = 0) -> bool:
    if type(value) not in (list, tuple, set, frozenset, dict):
        return _is_plain(value)
    items = value.items() if type(value) is dict else value
    return depth < 6 and len(value) <= 100_000 and all(_is_data(item, depth + 1) for item in items)


def _in_order(value: Any) -> Any:
    """A set's order changes from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, value))
    if isinstance(value, list | tuple | dict):
        return [_in_order(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value


def _is_constant(name: str, value: Any, module: ast.Module) -> bool:
    """Not a place, which may move, nor an object or a dict that may hold other settings, such as `steps`."""
    if isinstance(value, str):
        return "://" not in value and not ("/" in value and os.path.exists(value))
    return callable(value) or (_is_data(value) and not (isinstance(value, dict) and is_read_by_config(name, module)))


def _is_generated(cls: type, member: Any) -> bool:
    """A dataclass's methods hold its defaults, which count as values."""
    code = getattr(inspect.unwrap(member) if inspect.isfunction(member) else None, "__code__", None)
    return dataclasses.is_dataclass(cls) and code is not None and "__create_fn__" in code.co_qualname


def _imported_if_users(name: str) -> Any:
    with contextlib.suppress(Exception):  # The function's own import will tell.
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and not is_library_file(spec.origin if spec.has_location and spec.origin else "<frozen "):
            return importlib.import_module(name)
    return None

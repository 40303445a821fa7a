"""Digests of a user's function, by which a resume can tell that it has been edited.

It follows the helpers, classes and constants that the function uses, through the user's code and no further.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from jaxrlhf.storage.source_code import assigned_to, canonical, definition, module_source
from jaxrlhf.user_code import is_library_file

_MOST_DEPTH = 12
_MOST_ITEMS = 100

# By the names that lead from the function to each part, joined with "/":
#   code       {"source": ...} of a function, or {"statement": ...} of a module's constant
#   arguments  the numbers that `functools.partial` has bound
#   values     other numbers and strings that it holds. They may be a port or a key, new at each start.
Digests = dict[str, dict[str, Any]]
Parts = Iterator[tuple[str, Any]]


def digests_of(function: Any) -> Digests:
    walk = _Walk(function)
    walk.visit("", function)
    return {"code": walk.code, "arguments": walk.arguments, "values": walk.values}


def edited_parts(old: Digests, new: Digests, kind: str) -> list[str]:
    """The names of the parts that differ, where "" is the function itself.

    A part that only one side has, such as a client made at first use, is ignored.
    """
    was = old[kind]
    now = new[kind]
    paths = was.keys() & now.keys()
    if kind == "code":  # Earlier releases recorded other forms too.
        edited = [path for path in paths if any(was[path].get(form, d) != d for form, d in now[path].items())]
    else:
        if kind == "arguments":
            paths |= {path for path in (*was, *now) if path.count("/") == 1}  # The function's own may come or go.
        edited = [path for path in paths if was.get(path) != now.get(path)]
    return sorted({path.rpartition("/")[2] for path in edited})


class _Walk:
    def __init__(self, root: Any) -> None:
        self.code: dict[str, dict[str, str]] = {}
        self.arguments: dict[str, Any] = {}
        self.values: dict[str, str] = {}
        self._seen: dict[int, Any] = {}
        while isinstance(root, functools.partial):
            root = root.func
        self._package = str(getattr(root, "__module__", None)).partition(".")[0]  # The user's, even if installed.

    def visit(self, path: str, value: Any) -> None:
        if _is_data(value):
            self.values[path] = _digest(_in_order(value))
        elif id(value) not in self._seen and path.count("/") <= _MOST_DEPTH:
            self._seen[id(value)] = value
            for name, part in self._parts(path, value):
                self.visit(f"{path}/{name}" if name else path, part)

    def _parts(self, path: str, value: Any) -> Parts:
        """Yields the name and value of each part that `value` uses. An empty name stands for what it only wraps."""
        if isinstance(value, functools.partial):
            yield "", value.func
            positional = [(f"argument {number}", item) for number, item in enumerate(value.args, 1)]
            for name, item in [*positional, *value.keywords.items()]:
                if type(item) in (bool, int, float):
                    self.arguments[f"{path}/{name}"] = repr(item)
                else:
                    yield name, item
        elif isinstance(value, types.MethodType):
            yield "", value.__func__
            yield "self", value.__self__
        elif isinstance(value, staticmethod | classmethod | property):
            yield "", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(path, value)
        elif isinstance(value, list | tuple | dict):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))[:_MOST_ITEMS]
            yield from ((f"{path.rpartition('/')[2]}[{key!r}]", item) for key, item in items if callable(item))
        elif isinstance(value, type):
            for base in value.__mro__:
                if self._is_users(base.__module__):
                    for name, member in vars(base).items():
                        if not name.startswith("__") or callable(member):
                            yield f"{base.__name__}.{name}", member
        elif self._is_users(type(value).__module__):
            yield "", type(value)
            yield from list(getattr(value, "__dict__", {}).items())
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", {}):
            yield "", value.__wrapped__

    def _parts_of_function(self, path: str, function: types.FunctionType) -> Parts:
        code = function.__code__
        namespace = function.__globals__
        closure: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # A variable is not set yet.
            closure |= inspect.getclosurevars(function).nonlocals
        if is_library_file(code.co_filename) and not self._is_users(str(namespace.get("__name__"))):
            yield from ((name, value) for name, value in closure.items() if callable(value))  # A decorator.
            return
        module = module_source(code.co_filename, namespace)
        node = definition(module, code)
        if node:
            self.code[path] = {"source": _digest(canonical(node))}
        yield from closure.items()
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield from ((f"default {number}", value) for number, value in enumerate(defaults, 1))
        names = _names_in(code)
        attributes = [part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)] if node else names
        variables = [name for name in _variables_in([node]) if name in names] if node else names
        for name, value in self._globals(path, variables, namespace, module):
            if not isinstance(value, types.ModuleType):
                yield name, value
            elif self._is_users(value.__name__):
                source = module_source(vars(value).get("__file__") or "", vars(value))
                members = self._globals(f"{path}/{name}", attributes, vars(value), source)
                yield from ((f"{name}/{attribute}", member) for attribute, member in members)

    def _globals(self, path: str, names: list[str], namespace: dict[str, Any], module: ast.Module) -> Parts:
        """A constant counts as it is written, so that `START = time.time()` is no edit and `BONUS = 2` is one."""
        names = list(dict.fromkeys(names))
        for name in names:  # The list grows during the loop.
            if name not in namespace:
                continue
            written = assigned_to(name, module)
            is_constant = bool(written) and _is_constant(namespace[name])
            if is_constant:
                self.code[f"{path}/{name}"] = {"statement": _digest(canonical(written))}
                names += [other for other in _variables_in(written) if other not in names]
            if not is_constant or isinstance(written[-1], ast.Constant):  # A notebook's later cell may set it again.
                yield name, namespace[name]

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and module != "__main__":
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        is_own_package = package == self._package and package != "jaxrlhf"
        return is_own_package or not is_library_file(file or "")


def _names_in(code: types.CodeType) -> list[str]:
    """Globals and attributes. `inspect.getclosurevars` misses those of the comprehensions and functions inside it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for child in inner for name in _names_in(child))]


def _variables_in(nodes: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)))


def _is_constant(value: Any) -> bool:
    """Whether it is plain data, other than a path or URL, which may move, or a dict, which may hold other settings."""
    if isinstance(value, str):
        return "://" not in value and not ("/" in value and os.path.exists(value))
    return _is_data(value) and not isinstance(value, dict)


def _is_data(value: Any, depth: int = 0) -> bool:
    if type(value) not in (list, tuple, set, frozenset, dict):
        return value is None or type(value) in (bool, int, float, str, bytes, re.Pattern)
    items = value.items() if type(value) is dict else value
    return depth < 6 and len(value) <= 100_000 and all(_is_data(item, depth + 1) for item in items)


def _in_order(value: Any) -> Any:
    """Sorts the sets in a value, because a set's order changes from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, value))
    if isinstance(value, list | tuple | dict):
        return [_in_order(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]

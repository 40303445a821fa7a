"""Digests of a reward function, by which a resume can tell that it has been edited.

It follows the helpers, classes and constants that the function uses, through the user's code and no further.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import linecache
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from jaxrlhf.user_code import instructions, is_library_file

_MOST_DEPTH, _MOST_ITEMS = 12, 100
_NOT_CODE = ("annotation", "returns", "type_comment", "kind")
_LAYOUT_OPERATIONS = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# By the names that lead from the function to each part, joined with "/":
#   code       {"source": ..., "bytecode 3.11": ...} of functions, and of the statements that set their globals
#   arguments  the numbers that `functools.partial` has bound
#   values     other numbers and strings that it holds. They may be a port or a key, new at each start.
Digests = dict[str, dict[str, Any]]


def digests_of(function: Any) -> Digests:
    walk = _Walk(function)
    walk.visit("", function)
    values = {path: value for path, value in walk.values.items() if path.rpartition("/")[2] not in walk.rebound}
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
        if _is_plain(value):
            self.values[path] = _digest(value)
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
        elif isinstance(value, list | tuple | dict):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))[:_MOST_ITEMS]
            yield from ((f"{path.rpartition('/')[2]}[{key!r}]", item) for key, item in items if callable(item))
        elif isinstance(value, type):
            for base in filter(self._is_users, value.__mro__):
                members = vars(base).items()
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
        module, used = _parsed(code.co_filename, function.__globals__), instructions(code)
        node = _definition(module, code)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.code[path] = {"source": _digest(_canonical(node))} if node else {}
        self.code[path][f"bytecode {_PYTHON}"] = _digest((_bytecode(code), tuple(filter(_is_plain, defaults))))
        if code.co_name not in ("__init__", "__post_init__"):
            self.rebound |= {i.argval for i in used if i.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
        yield from closure.items()
        yield from ((f"default {number}", value) for number, value in enumerate(defaults, 1))
        attributes = [i.argval for i in used if i.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        names = [i.argval for i in used if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        yield from self._globals(path, names, attributes, function.__globals__, module)

    def _globals(
        self, path: str, names: list[str], attributes: list[str], namespace: dict[str, Any], module: ast.Module
    ) -> Iterator[tuple[str, Any]]:
        """A constant counts as it is written, so that `START = time.time()` is no edit and `BONUS = 2` is one."""
        names = list(dict.fromkeys(names))
        for name in names:  # It grows.
            if name not in namespace:
                continue
            value = namespace[name]
            if statements := [statement for statement in module.body if _assigns(statement, name)]:
                self.code[f"{path}/={name}"] = {"source": _digest(_canonical(statements))}
                read = (node.id for one in statements for node in ast.walk(one) if isinstance(node, ast.Name))
                names += [other for other in dict.fromkeys(read) if other not in names]
            if isinstance(value, types.ModuleType):
                file = vars(value).get("__file__")
                if file and path.count("/") < _MOST_DEPTH and attributes and self._is_users(value):
                    inner = self._globals(f"{path}/{name}", attributes, [], vars(value), _parsed(file, vars(value)))
                    yield from ((f"{name}/{attribute}", part) for attribute, part in inner)
            elif not (statements and _is_plain(value)):
                yield name, value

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


def _parsed(filename: str, namespace: dict[str, Any]) -> ast.Module:
    """Notebooks keep their cells in `linecache` too. Without a source, the module is empty."""
    linecache.checkcache(filename)
    return _parsed_text("".join(linecache.getlines(filename, namespace)))


@functools.lru_cache(16)
def _parsed_text(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")


def _definition(module: ast.Module, code: types.CodeType) -> ast.AST | None:
    """The innermost one that begins on the code's line and holds all its instructions: a line may have two lambdas."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if None not in (line, end_line, column, end_column) and (column, end_column) != (0, 0)
    ]
    found = None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
        elif isinstance(node, ast.Lambda) and (code.co_name, node.lineno) == ("<lambda>", code.co_firstlineno):
            start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
            if spans and all(start <= first and last <= end for first, last in spans):
                found = node
    return found


def _assigns(statement: ast.stmt, name: str) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return False
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return any(isinstance(node, ast.Name) and node.id == name for target in targets for node in ast.walk(target))


def _canonical(node: Any) -> Any:
    """Without positions, docstrings and annotations, and without empty fields, as each Python has a few more."""
    if isinstance(node, list):
        return [_canonical(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE)
    return type(node).__name__, [(name, _canonical(value)) for name, value in fields if value not in (None, [])]


def _bytecode(code: types.CodeType) -> list[Any]:
    """For a function that has no source, such as one from `exec`."""
    kept = [i for i in dis.get_instructions(code) if i.opname not in _LAYOUT_OPERATIONS]

    def argument(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return sum(other.offset < value for other in kept)
        if isinstance(value, frozenset):  # Its order changes from one process to the next.
            return sorted(map(ascii, value))
        return _bytecode(value) if isinstance(value, types.CodeType) else value

    return [(instruction.opname, argument(instruction)) for instruction in kept]

"""Finds a function in its source, and puts code in forms that layout and comments leave the same."""

import ast
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

_NOT_CODE = ("annotation", "returns", "type_comment", "kind")
_LAYOUT_OPERATIONS = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")


def source_of(filename: str, namespace: dict[str, Any]) -> str:
    """Notebooks keep their cells in `linecache` too. Empty if there is none."""
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename, namespace))


@functools.lru_cache(16)
def parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when it was run.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")


def is_as_written(code: types.CodeType, text: str) -> bool:
    """False if the file has been edited since it was imported."""
    alike = (other for other in _compiled(text) if other.co_firstlineno == code.co_firstlineno)
    return bytecode(code) in map(bytecode, alike)


@functools.lru_cache(16)
def _compiled(text: str) -> list[types.CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            found = [compile(parsed(text), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    except SyntaxError:
        return []
    for code in found:  # It grows.
        found += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return found


def definition(module: ast.Module, code: types.CodeType) -> ast.AST | None:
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


def assigned_to(name: str, module: ast.Module) -> list[ast.expr]:
    """The expressions that a module gives to one of its globals."""
    found = []
    for statement in _top_level(module):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                pairs = [(target, statement.value)]
                if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                    pairs = list(zip(target.elts, statement.value.elts, strict=False))
                found += [value for place, value in pairs if _mentions(place, name)]
    return found


def imported_as(name: str, module: ast.Module) -> list[tuple[str, str]]:
    """The module and the name that `from ... import` takes a global from."""
    imports = (one for one in _top_level(module) if isinstance(one, ast.ImportFrom) and not one.level)
    return [(str(one.module), a.name) for one in imports for a in one.names if (a.asname or a.name) == name]


def is_read_by_config(name: str, module: ast.Module) -> bool:
    """Whether a run's folder or length may come from it."""
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    keywords = (word for call in calls for word in call.keywords if word.arg in ("run_dir", "steps", "epochs", None))
    return any(_mentions(keyword.value, name) for keyword in keywords)


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """With the statements under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield child
            yield from _top_level(child)


def _mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))


def canonical(node: Any) -> Any:
    """Without positions, docstrings and annotations, and without empty fields, as each Python has a few more."""
    if isinstance(node, list):
        return [canonical(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE)
    return type(node).__name__, [(name, canonical(value)) for name, value in fields if value not in (None, [])]


def bytecode(code: types.CodeType) -> list[Any]:
    """For a function that has no source, such as one from `exec`."""
    kept = [i for i in dis.get_instructions(code) if i.opname not in _LAYOUT_OPERATIONS]

    def argument(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return sum(other.offset < value for other in kept)
        if isinstance(value, frozenset):  # Its order changes from one process to the next.
            return sorted(map(ascii, value))
        return bytecode(value) if isinstance(value, types.CodeType) else value

    return [(instruction.opname, argument(instruction)) for instruction in kept]

"""Finds a function in its source, and puts it in a form that layout and comments leave the same."""

import ast
import functools
import linecache
import types
import warnings
from typing import Any

_NOT_CODE = ("annotation", "returns", "type_comment", "kind")


def module_source(filename: str, namespace: dict[str, Any]) -> ast.Module:
    """Notebooks keep their cells in `linecache` too. Empty if there is no source."""
    linecache.checkcache(filename)
    return _parsed("".join(linecache.getlines(filename, namespace)))


@functools.lru_cache(16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when it was run.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")


def definition(module: ast.Module, code: types.CodeType) -> ast.AST | None:
    """Finds the code's node. `inspect.getsource` would give a lambda's whole line, with all else that is on it."""
    starts = [(line, column) for line, _, column, end_column in code.co_positions() if end_column]
    found = None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
        elif isinstance(node, ast.Lambda) and (code.co_name, node.lineno) == ("<lambda>", code.co_firstlineno):
            first = node.body.lineno, node.body.col_offset
            last = node.body.end_lineno, node.body.end_col_offset
            if starts and all(first <= start < last for start in starts):
                found = node
    return found


def assigned_to(name: str, module: ast.Module) -> list[ast.expr]:
    """The expressions that statements at a module's top level give to this name alone."""
    found = []
    for statement in module.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and target.id == name:
                found.append(statement.value)
    return found


def canonical(node: Any) -> Any:
    """Without positions, docstrings and annotations, and without empty fields, as each Python has a few more."""
    if isinstance(node, list):
        return [canonical(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE)
    return type(node).__name__, [(name, canonical(value)) for name, value in fields if value not in (None, [])]

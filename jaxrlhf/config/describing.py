"""What the config's fields mean. Python keeps no docstrings of fields, so they are read from the source."""

import ast
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxrlhf.config.checks import Checked, alternatives, field_types


class Field(NamedTuple):
    default: str | None
    """As the source has it, or None if the field is required."""
    meaning: str


class Setting(NamedTuple):
    path: str
    """As in an override, without `--config`."""
    value: str
    meaning: str


@functools.cache
def declared_fields(cls: type) -> dict[str, Field]:
    """The fields that a class declares itself."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for line, following in itertools.pairwise(definition.body):
        if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr):
            default = None if line.value is None else ast.unparse(_default_in(line.value))
            found[ast.unparse(line.target)] = Field(default, " ".join(ast.literal_eval(following.value).split()))
    return found


def _default_in(value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "field":
        return next(keyword.value for keyword in value.keywords if keyword.arg == "default")
    return value


def all_fields(cls: type) -> dict[str, Field]:
    """A class's fields, the inherited ones included. The positional one comes first."""
    found: dict[str, Field] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith(f"{__package__}."):  # A user's subclass may have no source to read.
            found |= declared_fields(base)
    fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))
    return {field.name: found.get(field.name, Field(None, "")) for field in fields}


def settings_of(part: Checked, path: str = "") -> Iterator[Setting]:
    """Every field of a config and of the parts in it."""
    hints = field_types(type(part))
    hidden = {field.name for field in dataclasses.fields(part) if not field.repr}
    for name, field in all_fields(type(part)).items():
        value = getattr(part, name)
        place = f"{path}.{name}"
        shown = "..." if value and name in hidden else _brief(value)
        meaning = field.meaning
        if value is None:
            meaning += _absent_fields(hints[name])
        yield Setting(place, shown, meaning)
        if isinstance(value, Checked):
            yield from settings_of(value, place)
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                if isinstance(item, Checked):
                    yield from settings_of(item, f"{place}[{index}]")


def _absent_fields(hint: Any) -> str:
    parts = (option for option in alternatives(hint) if isinstance(option, type) and issubclass(option, Checked))
    return "".join(f" A {part.__name__} has {', '.join(all_fields(part))}." for part in parts)


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, Checked):
        return f"{type(value).__name__}(...)"
    return getattr(value, "__qualname__", repr(value)) if callable(value) else repr(value)

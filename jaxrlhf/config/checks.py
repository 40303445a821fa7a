"""The base of every config class: field names, types and ranges are checked when a config is made."""

import collections.abc
import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from jaxrlhf.config.peers import our_name
from jaxrlhf.config.rows import Rows
from jaxrlhf.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Range:
    """A condition on a number, and the words for it in an error."""

    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Range("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda value: value >= 0)]
Share = Annotated[float, Range("from 0 to 1", lambda value: 0 <= value <= 1)]
ProperShare = Annotated[float, Range("from 0 to below 1", lambda value: 0 <= value < 1)]
PositiveShare = Annotated[float, Range("above 0 and at most 1", lambda value: 0 < value <= 1)]
AboveOne = Annotated[float, Range("above 1", lambda value: value > 1)]
Seed = Annotated[int, Range("from 0 to 2**31 - 1", lambda value: 0 <= value < 2**31)]


@dataclasses.dataclass(frozen=True)
class Checked:
    """A frozen dataclass that refuses unknown, missing and ill-typed fields with a `UserError`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        for name in kwargs:
            require_field(cls, name)
        if len(args) > 1:
            raise UserError(f"{cls.__name__} takes its arguments after the first by keyword.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in field_types(type(self)).items():
            object.__setattr__(self, name, checked(getattr(self, name), hint, f"{type(self).__name__}.{name}"))
        self._check()

    def _check(self) -> None:
        """Checks that span several fields."""

    @classmethod
    def from_bare(cls, value: Any) -> "Checked":
        """What a plain value, such as a name or a function, means where this class is expected."""
        raise TypeError


def checked(value: Any, hint: Any, title: str) -> Any:
    try:
        return _conform(value, hint)
    except TypeError:
        raise UserError(f"{title} must be {_in_words(hint)}, not {value!r:.300}.") from None


_type_hints = functools.cache(typing.get_type_hints)  # Each config that is made asks, and resolving them is slow.


def field_types(cls: type) -> dict[str, Any]:
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def require_field(cls: type, name: str) -> None:
    fields = field_types(cls)
    if name not in fields:
        ours = our_name(name, set(fields))
        advice = f"Here that is {ours!r}: see docs/reference/migrating.md." if ours else suggest(name, fields)
        raise UserError(f"{cls.__name__} has no field {name!r}. {advice}")


def require_plain_data(value: Any, title: str) -> None:
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise UserError(f"{title} must be plain data: {error}.") from None


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _conform(value: Any, hint: Any) -> Any:
    """The value in the one form that configs hold (lists as tuples, paths as strings), or a TypeError."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    options = alternatives(hint)
    if len(options) > 1:
        for option in options:
            try:
                return _conform(value, option)
            except TypeError:
                continue
    elif origin is Annotated:
        number = _conform(value, arguments[0])
        if arguments[1].holds(number):
            return number
    elif origin is Literal:
        if value in arguments:
            return arguments[arguments.index(value)]
    elif origin is collections.abc.Sequence:
        with contextlib.suppress(TypeError):
            if isinstance(value, list | tuple):
                return tuple(_conform(item, arguments[0]) for item in value)
        if _is_config_class(arguments[0]):  # One reward or source needs no list.
            return (_conform(value, arguments[0]),)
    elif hint in (int, float):
        kind = numbers.Integral if hint is int else numbers.Real
        if isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(value):
            return hint(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, origin or hint):
        return value
    elif _is_config_class(hint) or hint is Rows:
        return hint.from_bare(value)
    raise TypeError


def _is_config_class(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Checked)


def _in_words(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    options = alternatives(hint)
    if len(options) > 1:
        return " or ".join(map(_in_words, options))
    if origin is Annotated:
        return f"{_in_words(arguments[0])} ({arguments[1].words})"
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is collections.abc.Sequence:
        return f"a list, each item {_in_words(arguments[0])}"
    if origin is collections.abc.Callable:
        return "a function"
    plain = {
        int: "a whole number",
        float: "a number",
        str: "a string",
        bool: "True or False",
        type(None): "None",
        dict: "a dict",
        Rows: "a datasets.Dataset or a list of dicts",
    }
    return plain.get(origin or hint) or f"a config.{hint.__name__}"

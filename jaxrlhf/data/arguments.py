"""A call's arguments against its tool's JSON Schema: gives them the types that it asks for, and finds what is wrong."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import referencing

from jaxrlhf.data.call_values import Cursor

_OTHER_SOURCES_OF_NAMES = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
_MESSAGE_CHARACTERS = 200


class Parameters:
    """The parameters of one tool, which is given in the form that chat templates take."""

    def __init__(self, tool: dict[str, Any]) -> None:
        self._name = tool["function"].get("name")
        schema = tool["function"].get("parameters")
        self._schema = dict(schema) if isinstance(schema, dict) else {}  # A row's own tools may have any shape.
        draft = jsonschema.validators.validator_for(self._schema, default=jsonschema.Draft202012Validator)
        self._schema.pop("$schema", None)  # A reference to the root would go back to that draft's own validator.
        # With an empty registry, no `$ref` is ever fetched.
        self._validator = _adapted(draft)(self._schema, registry=referencing.Registry())

    def typed(self, arguments: dict[str, Any], *, values_are_text: bool) -> dict[str, Any]:
        """Reads "2" and 2.0 as 2 where an integer is wanted. A null where none is allowed leaves the argument out."""
        found = {}
        for name, value in arguments.items():
            is_null = value is None or (values_are_text and value in ("null", "None"))
            readings: list[Any]
            if is_null:
                readings = [None, value]
            elif isinstance(value, str):
                readings = [value, *_values_spelt_by(value)]
            else:
                readings = [value, _with_integers(value)]
            fitting = [reading for reading in readings if self._fits(name, reading)]
            is_optional = name in self._properties and name not in self._required
            if fitting:
                found[name] = fitting[0]
            elif not (is_null and is_optional):
                found[name] = value
        return found

    def fault(self, arguments: dict[str, Any]) -> str | None:
        """What is wrong with the arguments, as a message for the model, or None."""
        for name in self._required:
            if name not in arguments:
                return f"{self._name} needs the argument {name!r}."
        takes_others = any(self._schema.get(keyword, False) is not False for keyword in _OTHER_SOURCES_OF_NAMES)
        for name in arguments:
            if name not in self._properties and not takes_others:
                return f"{self._name} has no argument {name!r:.60}. It takes: {', '.join(self._properties) or 'none'}."
        error = jsonschema.exceptions.best_match(self._validator.iter_errors(arguments))
        if error is None:
            return None
        place = ".".join(map(str, error.absolute_path))
        subject = f"The argument {place!r:.60}" if place else "The call"
        if error.validator == "type" and isinstance(error.validator_value, str):
            return f"{subject} of {self._name} must be of type {error.validator_value}."
        return f"{subject} of {self._name} is not valid: {error.message[-_MESSAGE_CHARACTERS:]}"

    @property
    def _properties(self) -> dict[str, Any]:
        return self._schema.get("properties") or {}

    @property
    def _required(self) -> list[str]:
        required = self._schema.get("required")
        return required if isinstance(required, list) else []

    def _fits(self, name: str, value: Any) -> bool:
        return not any(error.path for error in self._validator.iter_errors({name: value}))


def _values_spelt_by(text: str) -> list[Any]:
    """The values that the text can be read as. There are none if it is not a literal."""
    cursor = Cursor(text)
    try:
        value = cursor.literal()
        cursor.take(r"\Z")
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return []
    return [value, _with_integers(value)]


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53  # Above that, digits are lost.
    return int(value) if is_whole else value


@functools.cache
def _adapted(draft: Any) -> Any:
    """The draft's validator class with our rules. 2.0 is not an integer, as a Python function would get a float."""
    types = draft.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    rules = {keyword: functools.partial(_apply, rule) for keyword, rule in draft.VALIDATORS.items()}
    return jsonschema.validators.extend(draft, rules, type_checker=types)


def _apply(rule: Callable[..., Any], validator: Any, setting: Any, value: Any, schema: dict[str, Any]) -> Iterator[Any]:
    if value is None and schema.get("nullable"):  # As Transformers writes an optional type.
        return
    try:
        yield from rule(validator, setting, value, schema) or ()
    except Exception:  # A rule that cannot be applied, such as a remote `$ref` or an unknown type, is left to the tool.
        return

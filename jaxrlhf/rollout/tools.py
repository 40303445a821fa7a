"""A tool: its schema, and what the model is told of a call of it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.rollout.calling import Caller, EnvironmentFailed, TimedOut
from jaxrlhf.user_code import function_name

_JSON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}
_ERROR_CHARACTERS = 300


class CallError(Exception):
    """Its message is for the model."""


@dataclasses.dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]  # In the form that chat templates take.
    fn: Callable[..., Any]

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> "Tool":
        from transformers.utils import get_json_schema

        try:
            return cls(get_json_schema(fn), fn)
        except Exception as error:
            raise UserError(
                f"The tool {function_name(fn)} cannot be described to the model: {error}. A tool is a function with "
                "type hints, and a docstring in Google's style that has each argument under `Args:`."
            ) from error

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    async def call(self, arguments: dict[str, Any], caller: Caller) -> str:
        self._check(arguments)
        try:
            return _as_text(await caller(self.fn, **arguments))
        except (CallError, EnvironmentFailed):
            raise
        except Exception as error:
            cause = f"gave {error}" if isinstance(error, TimedOut) else f"raised {type(error).__name__}: {error}"
            raise CallError(f"{self.name} {cause}"[:_ERROR_CHARACTERS]) from error

    def _check(self, arguments: dict[str, Any]) -> None:
        parameters = self.schema["function"].get("parameters") or {}
        known = parameters.get("properties") or {}
        if missing := [name for name in parameters.get("required", ()) if name not in arguments]:
            raise CallError(f"{self.name} needs the argument {missing[0]!r}.")
        for name, value in arguments.items():
            if name not in known and not parameters.get("additionalProperties"):
                raise CallError(f"{self.name} has no argument {name!r:.60}. It takes: {', '.join(known) or 'none'}.")
            kind = str(known.get(name, {}).get("type"))
            is_left_out = value is None and (name not in parameters.get("required", ()) or known[name].get("nullable"))
            if not (is_left_out or isinstance(value, _JSON_TYPES.get(kind, object))):
                raise CallError(f"The argument {name!r} of {self.name} must be of type {kind}.")


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if found.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are called {tool.name}, so a call could mean either. Rename one.")
    return found


def _as_text(result: Any) -> str:
    """As TRL has it: a list of content blocks, or else the result as Python prints it."""
    if isinstance(result, list) and result and all(isinstance(b, Mapping) and "type" in b for b in result):
        if all(block["type"] == "text" and "text" in block for block in result):
            return "".join(str(block["text"]) for block in result)
        if any(block["type"] == "image" for block in result):
            raise EnvironmentFailed("A tool gave an image, and the model reads only text.")
    return str(result)

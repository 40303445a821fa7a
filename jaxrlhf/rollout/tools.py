"""A tool: its schema, and what the model is told of a call of it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxrlhf.data.arguments import Parameters
from jaxrlhf.errors import UserError
from jaxrlhf.redaction import redact
from jaxrlhf.rollout.calling import Caller, EnvironmentFailed
from jaxrlhf.runtime.runner import TimedOut
from jaxrlhf.user_code import function_name

_ERROR_CHARACTERS = 300


class CallError(Exception):
    """A call that has failed. The model gets the message as the call's result."""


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
        fault = Parameters(self.schema).fault(arguments)
        if fault:
            raise CallError(fault)
        try:
            return _as_text(await caller(self.fn, **arguments))
        except (CallError, EnvironmentFailed):
            raise
        except Exception as error:
            cause = f"gave {error}" if isinstance(error, TimedOut) else f"raised {type(error).__name__}: {error}"
            raise CallError(redact(f"{self.name} {cause}")[:_ERROR_CHARACTERS]) from error


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if found.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are called {tool.name}, so a call could mean either. Rename one.")
    return found


def _as_text(result: Any) -> str:
    """The text of a list of content blocks, or else the result as Python prints it. TRL does the same."""
    if isinstance(result, list) and result and all(isinstance(b, Mapping) and "type" in b for b in result):
        if all(block["type"] == "text" and "text" in block for block in result):
            return "".join(str(block["text"]) for block in result)
        if any(block["type"] == "image" for block in result):
            raise EnvironmentFailed("A tool gave an image, and the model reads only text.")
    return str(result)

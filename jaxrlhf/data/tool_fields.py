"""For the chat templates that read neither `tools` nor `tool_calls`, but take them as text in a message's fields."""

import json
from collections.abc import Sequence
from typing import Any

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn
from jaxrlhf.data.tool_calls import function_of

_SYSTEM = turn("system", "You are a helpful assistant with some tools.")


def with_tool_fields(template: str, turns: Sequence[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """The turns as Phi-4-mini's or Olmo 3 Think's template reads them. For any other, they stay as they are."""
    if "tool_calls" in template:
        return list(turns)
    if "<|/tool|>" in template:
        functions = [tool["function"] for tool in tools or ()]
        return _with_schemas([_for_phi(message) for message in turns], "tools", functions)
    if "<function_calls>" in template:
        return _with_schemas([_for_olmo(message) for message in turns], "functions", tools)
    return list(turns)


def _with_schemas(turns: list[Message], field: str, schemas: list[dict[str, Any]] | None) -> list[Message]:
    if not schemas:
        return turns
    if turns[0]["role"] != "system":
        turns = [_SYSTEM, *turns]
    system, *rest = turns
    return [system | {field: _as_json(schemas)}, *rest]


def _for_phi(message: Message) -> Message:
    functions = _functions(message)
    if not functions:
        return message
    return message | {"content": f"{message['content'] or ''}<|tool_call|>{_as_json(functions)}<|/tool_call|>"}


def _for_olmo(message: Message) -> Message:
    def written(function: dict[str, Any]) -> str:
        arguments = ", ".join(f"{name}={_as_json(value)}" for name, value in function["arguments"].items())
        return f"{function['name']}({arguments})"

    if message["role"] == "tool":
        return message | {"role": "environment"}
    functions = _functions(message)
    return message | {"function_calls": "\n".join(map(written, functions))} if functions else message


def _functions(message: Message) -> list[dict[str, Any]]:
    functions = map(function_of, message.get("tool_calls", ()))
    return [function for function in functions if function]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

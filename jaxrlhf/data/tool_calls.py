"""Brings tool calls and tool schemas into the one form that Transformers documents for chat templates."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.text_files import MAX_NESTING


def parse_calls(value: Any, from_arrow: bool) -> list[Any]:
    """One call or a list of them, as objects or as JSON."""
    calls = from_json(value, "a tool call")
    if from_arrow:
        calls = without_nulls(calls)
    return [_parse_call(call) for call in _listed(calls)]


def _parse_call(call: Any) -> Any:
    if not isinstance(call, Mapping):  # A template of the user's own may know what to do with it.
        return call
    outer = {key: value for key, value in call.items() if value is not None and ("function" in call or key == "id")}
    function = call.get("function", {key: value for key, value in call.items() if key not in ("id", "type")})
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise BadRow("a tool call has no name", f"{call!r:.100}")
    arguments = from_json(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}


def parse_tools(value: Any, from_arrow: bool) -> list[dict[str, Any]] | None:
    """The schemas in a column of tools, or None if it holds something else."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return None
    tools = from_json(value, "`tools`")
    tools = [from_json(tool, "`tools`") if _is_object(tool) else tool for tool in _listed(tools)]
    if not all(isinstance(tool, Mapping) and (tool.get("function") or tool.get("name")) for tool in tools):
        return None
    if from_arrow:
        tools = without_nulls(tools)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def function_of(call: Any) -> dict[str, Any] | None:
    return call["function"] if isinstance(call, Mapping) else None


def require_sound(value: Any, depth: int = 0) -> None:
    """Raises `ValueError` for what a tokenizer, a reward or a JSON file could not take."""
    if depth > MAX_NESTING or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("It is not plain data.")
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair.
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        for item in items:
            require_sound(item, depth + 1)


def require_sound_calls(turns: Iterable[Mapping[str, Any]]) -> None:
    """A model must not learn to write calls that no episode would run."""
    calls = (call for message in turns for call in message.get("tool_calls", ()))
    for function in filter(None, map(function_of, calls)):
        if not function["name"].strip():
            raise BadRow("a tool call has no name", f"{function!r:.100}")
        try:
            require_sound(function)
        except ValueError:
            raise BadRow("a tool call is not valid JSON", f"{function!r:.100}") from None


def from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{what} cannot be read as JSON", f"{value!r:.100}") from None


def without_nulls(value: Any) -> Any:
    """Removes null values at any depth. Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_object(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")

"""Reads the parts of a request that all APIs share. A null counts as absent, and anything malformed is a `Refusal`."""

import json
from collections.abc import Mapping
from typing import Any

from jaxrlhf.data.examples import Message
from jaxrlhf.data.text_files import MAX_NESTING
from jaxrlhf.data.tool_calls import require_sound
from jaxrlhf.rollout.endpoint.chat import Refusal

Json = dict[str, Any]

NO_PREFILL = "A turn that the model did not begin cannot be trained on. End with a user's message or a tool's result."
NO_LOGPROBS = "Leave it out. A run keeps log-probabilities in `rollouts/`."

_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_SAMPLING: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed"), int),
    **dict.fromkeys(("logit_bias", "reasoning", "thinking"), dict),
    "reasoning_effort": str,
}


def json_object(text: str | bytes, what: str) -> Json:
    try:
        value = json.loads(text)
        require_sound(value)
    except UnicodeError:
        raise Refusal(f"{what} is not valid Unicode. Send UTF-8, without halves of surrogate pairs.") from None
    except json.JSONDecodeError as error:
        raise Refusal(f"{what} is not valid JSON: {error}.") from None
    except (ValueError, RecursionError):
        raise Refusal(f"{what} has a number that is not finite, or over {MAX_NESTING} levels of nesting.") from None
    if not isinstance(value, dict):
        raise Refusal(f"{what} must be a JSON object, and is {value!r:.60}.")
    return value


def optional(fields: Json, key: str, kind: type, default: Any = None) -> Any:
    value = fields.get(key)
    if value is None:
        return default
    allowed = (int, float) if kind is float else (kind,)
    if type(value) not in allowed:
        raise Refusal(f"`{key}` must be {_KINDS[kind]}, and is {value!r:.60}.")
    return value


def required(fields: Json, key: str, kind: type) -> Any:
    value = optional(fields, key, kind)
    if value is None:
        raise Refusal(f"`{key}` is missing from {fields!r:.100}. It must be {_KINDS[kind]}.")
    return value


def objects(fields: Json, key: str) -> list[Json]:
    items = optional(fields, key, list, [])
    for item in items:
        if not isinstance(item, dict):
            raise Refusal(f"`{key}` must be a list of objects, and holds {item!r:.60}.")
    return items


def refuse_fields(fields: Json, reasons: Mapping[str, str]) -> None:
    for key, reason in reasons.items():
        if fields.get(key):
            raise Refusal(f"`{key}` is not supported. {reason}")


def role(message: Json) -> str:
    written = required(message, "role", str)
    if written not in _ROLES:
        raise Refusal(f"A message has the role {written!r:.60}. Choose from: {', '.join(_ROLES)}.")
    return _ROLES[written]


def parts(fields: Json, key: str) -> list[Json]:
    """Content is a string or a list of parts."""
    if isinstance(fields.get(key), str):
        return [{"type": "text", "text": fields[key]}]
    return objects(fields, key)


def part_text(part: Json) -> str:
    kind = required(part, "type", str)
    if kind not in _TEXT_PARTS:
        raise Refusal(f"Content of type {kind!r:.60} is not supported, as only text is trained on. Send text.")
    return required(part, "text", str)


def text(fields: Json, key: str) -> str:
    return "".join(part_text(part) for part in parts(fields, key))


def assistant(content: str, reasoning: str, calls: list[Json]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def encoded_call(call_id: str, function: Json) -> Json:
    """OpenAI's APIs hold the arguments as JSON in a string."""
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        arguments = json_object(required(function, "arguments", str), "A tool call's `arguments`")
    return tool_call(call_id, required(function, "name", str), arguments)


def tool_result(call_id: str, content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def conversation(messages: list[Message]) -> list[Message]:
    """Adjacent system messages become one, as most templates take only one."""
    if not messages:
        raise Refusal("The request has no messages. Send at least one.")
    merged = messages[:1]
    for message in messages[1:]:
        if message["role"] == merged[-1]["role"] == "system":
            merged[-1]["content"] += "\n\n" + message["content"]
        else:
            merged.append(message)
    return merged


def require_function(tool: Json, kind_of_function: str) -> None:
    kind = optional(tool, "type", str, kind_of_function)
    if kind != kind_of_function:
        raise Refusal(f"A tool of type {kind!r:.60} is not supported. Give it as a function that the agent runs.")


def tool_schema(function: Json, parameters_key: str) -> Json:
    """A schema with a name, a description and parameters. Templates fail on one that lacks any of them."""
    parameters = optional(function, parameters_key, dict, {"type": "object", "properties": {}})
    optional(parameters, "properties", dict)
    if "$schema" in parameters:
        required(parameters, "$schema", str)
    schema = {
        "name": required(function, "name", str),
        "description": optional(function, "description", str, ""),
        "parameters": parameters,
    }
    return {"type": "function", "function": schema}


def may_call(choice: Any) -> bool:
    if choice == "none":
        return False
    if choice not in (None, "auto"):
        raise Refusal(
            f"`tool_choice` is {choice!r:.80}, and a call that the model did not choose cannot be trained on. "
            'Set it to "auto".'
        )
    return True


def require_plain_text(fields: Json, key: str) -> None:
    kind = optional(fields, key, dict, {}).get("type")
    if kind not in (None, "text"):
        raise Refusal(
            f"`{key}` is of type {kind!r:.60}, and output that is forced into a format cannot be trained on. "
            "Leave it out, and ask for the format in the prompt."
        )


def token_limit(body: Json, key: str) -> int | None:
    limit = optional(body, key, int)
    if limit is not None and limit < 1:
        raise Refusal(f"`{key}` must be at least 1, and is {limit}.")
    return limit


def stop_strings(body: Json, key: str) -> tuple[str, ...]:
    stops = [body[key]] if isinstance(body.get(key), str) else optional(body, key, list, [])
    for stop in stops:
        if not (isinstance(stop, str) and stop):
            raise Refusal(f"`{key}` must hold strings that are not empty, and holds {stop!r:.60}.")
    return tuple(stops)


def variables(body: Json) -> Json:
    return optional(body, "chat_template_kwargs", dict, {})


def sampling(body: Json) -> Json:
    return {key: optional(body, key, kind) for key, kind in _SAMPLING.items() if body.get(key) is not None}

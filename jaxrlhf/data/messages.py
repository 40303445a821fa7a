"""Reads the ways in which people write a conversation, and gives turns with `role` and `content`."""

import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxrlhf.data.examples import Message
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tool_calls import function_of, parse_calls

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response", "function_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # As ShareGPT and ms-swift write an assistant's call.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_PART = re.compile("image|video|audio")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_SWITCHES = ("weight", "loss", "loss_mask", "label", "kto_tag", "train", "training")
# The names under which XTuner and others write one exchange as one object.
_EXCHANGES = (
    ("input", "output"),
    ("user", "assistant"),
    ("human", "assistant"),
    ("query", "response"),
    ("prompt", "response"),
)
_KEY_NAMES = {"role": "role", "from": "role", "content": "content", "value": "content"}
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")
_SPEAKER_ON_ANY_LINE = re.compile(r"(?:\A\s*|\r?\n)(Human|Assistant): ?")


class WrittenFloat(float):
    """A number from a file that remembers its spelling, so that a response of 1.50 is not trained on as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "WrittenFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def normal_key(key: Any) -> str:
    return str(key).strip().lower()


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_calls_as_text(message: Message) -> str:
    functions = (function_of(call) or call for call in message.get("tool_calls", ()))
    calls = (json.dumps(function, ensure_ascii=False, default=str) for function in functions)
    return "\n".join(filter(None, [message["content"], *calls]))


def shared_length(first: str, second: str) -> int:
    """How many characters both texts begin with."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def as_text(value: Any, key: str) -> str:
    """A string as it is, or a number as it was written."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadRow("the text has half of a surrogate pair", f"{value[error.start]!r} in `{key}`") from None
        return value
    if isinstance(value, WrittenFloat):
        return value.spelling
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise BadRow(f"`{key}` is not text", f"it is {value!r:.60}")


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return {_KEY_NAMES.get(normal_key(key)) for key in value} >= {"role", "content"}


def switched_off(values: Mapping[str, Any]) -> str | None:
    """The key that marks a message or a row as not to be learnt. A CSV cell holds the value as text."""
    spelt = {
        normal_key(key): normal_key(value) for key, value in values.items() if isinstance(value, int | float | str)
    }
    for key in _SWITCHES:
        if spelt.get(key) in ("0", "0.0", "false"):
            return key
    return "masked" if spelt.get("masked") == "true" else None


def parse_messages(value: Any, key: str, from_arrow: bool = False) -> list[Message]:
    """A list of messages or of exchanges, or a single message."""
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple) or not items:
        raise BadRow(f"`{key}` is not a list of messages", f"it is {value!r:.60}")
    # Only a table gives a user's turn null calls. So this row was saved from one, and its other nulls are padding too.
    from_arrow |= any(
        isinstance(m, Mapping) and m.get("role") == "user" and m.get("tool_calls", 0) is None for m in items
    )
    turns: list[Message] = []
    for item in items:
        if not isinstance(item, Mapping):
            raise BadRow(f"`{key}` is not a list of messages", f"it holds {item!r:.60}")
        # Arrow gives each message the keys of all the others, as nulls.
        fields = {_KEY_NAMES.get(normal_key(name), str(name)): part for name, part in item.items() if part is not None}
        role = normal_key(fields.get("role"))
        last = turns[-1]["role"] if turns else None
        messages = [_parse_message(fields, from_arrow)] if "role" in fields else _parse_exchange(fields)
        for message in messages:
            if role in _CALL_ROLES and last == "assistant":  # Its text and all its calls are one turn.
                turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + message.get("tool_calls", [])
            elif role == "developer" and last == "system":  # Most templates take only one.
                turns[-1]["content"] += "\n\n" + message["content"]
            else:
                turns.append(message)
    return turns


def _parse_exchange(fields: dict[str, Any]) -> list[Message]:
    for asked, answered in _EXCHANGES:
        if asked in fields:
            keys = {"system": "system", asked: "user", answered: "assistant"}
            turns = [turn(role, as_text(fields[key], key)) for key, role in keys.items() if key in fields]
            return [message for message in turns if message["role"] != "system" or message["content"].strip()]
    raise BadRow("a message lacks its role or its content", f"{fields!r:.100}")


def _parse_message(fields: dict[str, Any], from_arrow: bool) -> Message:
    if not fields.keys() & {"content", "tool_calls", "function_call", *REASONING_KEYS}:
        raise BadRow("a message lacks its role or its content", f"{fields!r:.100}")
    written = fields.pop("role")
    role = normal_key(written)
    content = fields.pop("content", "")
    calls = [fields.pop(key, None) for key in ("tool_calls", "function_call")]
    if role in _CALL_ROLES:
        role = "assistant"
        calls = [content]
        content = ""
    if role not in _ROLES:
        raise BadRow("a message has an unknown role", f"{written!r:.60}")
    parsed: list[Any] = []
    for given in calls:
        if given:
            parsed += parse_calls(given, from_arrow)
    if parsed:
        fields["tool_calls"] = parsed
    if isinstance(content, list) and _ROLES[role] != "tool":
        for part in content:
            medium = _MEDIA_PART.search(str(_kind_of(part)))
            if medium:
                raise media_refusal(f"a message has a part of type {_kind_of(part)!r}", medium[0])
    if isinstance(content, list) and all(_kind_of(part) in (*_TEXT_PARTS, *_REASONING_PARTS) for part in content):
        reasoning = _text_of(content, _REASONING_PARTS)
        if reasoning:
            fields[REASONING_KEYS[0]] = reasoning
        content = _text_of(content, _TEXT_PARTS)
    elif _ROLES[role] == "tool" and isinstance(content, Mapping | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return turn(_ROLES[role], as_text(content, "content")) | fields


def media_refusal(where: str, medium: str) -> BadRow:
    return BadRow(f"it has {medium} content, and only text is trained on", where)


def _kind_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _text_of(parts: list[Any], kinds: tuple[str, ...]) -> str:
    def text(part: Any) -> Any:
        for key in ("text", "value", "content", part["type"]):
            if part.get(key) is not None:
                return part[key]
        return None

    return "".join(as_text(text(part), "content") for part in parts if part["type"] in kinds)


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\nAssistant:" in text


def parse_transcript(text: str) -> list[Message]:
    """The turns of `Human: ... Assistant: ...`. Empty turns and repeated speakers stay as they are."""
    # Where blank lines part the turns, a speaker's name after a single line break is only quoted.
    speaker = _SPEAKER if re.search(r"\n\r?\nAssistant:", text) else _SPEAKER_ON_ANY_LINE
    _, *pieces = speaker.split(text)
    return [turn(_ROLES[name.lower()], content) for name, content in zip(pieces[::2], pieces[1::2], strict=True)]

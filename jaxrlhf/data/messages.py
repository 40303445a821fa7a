"""Reads the ways in which people write a conversation, and gives turns with `role` and `content`."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxrlhf.data.examples import Message
from jaxrlhf.data.skipping import BadRow

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function", "ipython")},
}
_KEY_NAMES = {"role": "role", "from": "role", "content": "content", "value": "content"}
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")
_SPEAKER_ON_ANY_LINE = re.compile(r"(?:\A\s*|\r?\n)(Human|Assistant): ?")


class WrittenFloat(float):
    """A number from a file that remembers its spelling, so that a reply of 1.50 is not trained on as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "WrittenFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def normal_key(key: Any) -> str:
    return str(key).strip().lower()


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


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


def parse_messages(value: Any, key: str) -> list[Message]:
    """A list of messages, or a single one."""
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, list | tuple) or not messages:
        raise BadRow(f"`{key}` is not a list of messages", f"it is {value!r:.60}")
    return [_parse_message(message, key) for message in messages]


def _parse_message(value: Any, key: str) -> Message:
    if not isinstance(value, Mapping):
        raise BadRow(f"`{key}` is not a list of messages", f"it holds {value!r:.60}")
    # Arrow gives each message the keys of all the others, as nulls.
    message = {_KEY_NAMES.get(normal_key(name), str(name)): item for name, item in value.items() if item is not None}
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise BadRow("a message lacks its role or its content", f"{dict(value)!r:.100}")
    role, content = message.pop("role"), message.pop("content", "")
    if (known_role := _ROLES.get(normal_key(role))) is None:
        raise BadRow("a message has an unknown role", f"{role!r:.60}")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(as_text(part.get("text"), "content") for part in content)
    return turn(known_role, as_text(content, "content")) | message


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\nAssistant:" in text


def parse_transcript(text: str) -> list[Message]:
    """The turns of `Human: ... Assistant: ...`. Empty turns and repeated speakers stay as they are."""
    # Where blank lines part the turns, a speaker's name after a single line break is only quoted.
    speaker = _SPEAKER if re.search(r"\n\r?\nAssistant:", text) else _SPEAKER_ON_ANY_LINE
    _, *pieces = speaker.split(text)
    return [turn(_ROLES[name.lower()], content) for name, content in zip(pieces[::2], pieces[1::2], strict=True)]

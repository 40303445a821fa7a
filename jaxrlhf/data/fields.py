"""A row's values by the names that layouts know, and an account of which of them were used."""

from collections.abc import Mapping
from typing import Any, Literal

from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import BadRow

# Where a row has several keys of one kind, the first of them here counts.
CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "question", "instruction")
RARER_PROMPT_KEYS = ("query", "problem", "input")  # These yield to a `text` that is the whole row.
REPLY_KEYS = ("completion", "response", "output")
ANSWER_KEYS = ("solution", "answer")
CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response")
REJECTED_KEYS = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
TOOLS_KEYS = ("tools", "functions")
ANY_PROMPT_KEYS = (*CONVERSATION_KEYS, *PROMPT_KEYS, *RARER_PROMPT_KEYS, "text")
LAYOUT_KEYS = (*ANY_PROMPT_KEYS, *REPLY_KEYS, *ANSWER_KEYS, *CHOSEN_KEYS, *REJECTED_KEYS, "system")

Part = Literal["prompt", "reply", "rejected"]


class Fields:
    """A row's values by key. The case of keys is ignored, and null values count as missing."""

    def __init__(self, record: Mapping[Any, Any], from_arrow: bool) -> None:
        self._record = record
        self.from_arrow = from_arrow
        self._values: dict[str, Any] = {}
        self._parts: dict[str, Part | None] = {}
        self._taken: set[str] = set()
        for key, value in record.items():
            if value is not None:
                name = normal_key(key)
                if name in LAYOUT_KEYS and self._values.get(name, value) != value:
                    raise BadRow("two keys differ only in case", repr(name))
                self._values[name] = value

    def get(self, key: str | None) -> Any:
        return self._values.get(key or "")

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self._values), None)

    def first_filled(self, *keys: str) -> str | None:
        return next((key for key in keys if not is_blank(self._values.get(key))), None)

    def is_used(self, key: str) -> bool:
        return self._parts.get(key) is not None

    def use(self, key: str, part: Part | None = "prompt") -> Any:
        """The value, which goes into that part of the example. Rewards still get it as a column."""
        self._parts[key] = part
        return self._values.get(key)

    def take(self, key: str, part: Part | None = "prompt") -> Any:
        """As `use`, but the value is then no longer a column."""
        self._taken.add(key)
        return self.use(key, part)

    def trim_replies(self) -> None:
        for key in (*REPLY_KEYS, *CHOSEN_KEYS, *REJECTED_KEYS):
            reply = self._values.get(key)
            if isinstance(reply, str):
                self._values[key] = reply.removeprefix(" ")

    def columns(self) -> dict[str, Any]:
        return {str(key).strip(): value for key, value in self._record.items() if normal_key(key) not in self._taken}

    def parts(self) -> dict[str, Part | None]:
        """For each key that has a value, what it went into."""
        filled = (key for key, value in self._record.items() if not is_blank(value))
        return {str(key).strip(): self._parts.get(normal_key(key)) for key in filled}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | tuple) and not value)

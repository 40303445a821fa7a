"""Recognises a row's layout, and brings every layout into one form: a prompt and its replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import (
    as_text,
    is_transcript,
    normal_key,
    parse_messages,
    parse_transcript,
    shared_length,
    turn,
)
from jaxrlhf.data.skipping import BadRow

# Where a row has several keys of one kind, the first of them here counts.
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "question", "instruction")
_REPLY_KEYS = ("completion", "response", "output")
_PAIR_KEYS = ("chosen", "rejected")
LAYOUT_KEYS = (*_CONVERSATION_KEYS, *_PROMPT_KEYS, *_REPLY_KEYS, *_PAIR_KEYS, "answer", "text", "input", "system")


@dataclass(frozen=True)
class Row:
    """A row of any layout."""

    form: Literal["text", "strings", "messages"]
    """How it was written: raw text, a prompt and replies as strings, or a conversation."""
    prompt: list[Message]
    """Raw text and a string prompt are held as a user turn."""
    replies: list[list[Message]]
    """None, one, or the chosen and the rejected. A side of a pair can run over several turns."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The other columns. One that holds a single reply is among them, as rewards may check against it."""


class _Fields:
    """A row's values by key in any case. Null and blank values count as missing."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self._record, self._used = record, set[str]()
        self._values: dict[str, Any] = {}
        for key, value in record.items():
            if value is not None and (name := normal_key(key)) in LAYOUT_KEYS:
                if name in self._values and self._values[name] != value:
                    raise BadRow("two keys differ only in case", repr(name))
                self._values[name] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def first_filled(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self._values and not _is_blank(self._values[key])), None)

    def take(self, key: str) -> Any:
        """The value, which is then no longer one of the other columns."""
        self._used.add(key)
        return self._values.get(key)

    def trim_replies(self) -> None:
        for key in (*_REPLY_KEYS, *_PAIR_KEYS):
            if isinstance(reply := self._values.get(key), str):
                self._values[key] = reply.removeprefix(" ")

    def others(self) -> dict[str, Any]:
        return {str(key).strip(): value for key, value in self._record.items() if normal_key(key) not in self._used}


def parse_row(record: Any, *, chat: bool = True) -> Row:
    """Raises `BadRow` if the record has no known layout. Without `chat`, a transcript stays the string that it is."""
    if isinstance(record, list | tuple):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise BadRow("not an object or a list of messages", f"it is {record!r:.60}")
    fields = _Fields(record)
    if all(key in fields for key in _PAIR_KEYS) and fields.first_filled(*_PAIR_KEYS):
        row = _parse_pair(fields, chat)
    elif fields.first_filled(*_CONVERSATION_KEYS, *_PROMPT_KEYS):
        row = _parse_single(fields, chat)
    elif fields.first_filled("text"):
        row = Row("text", [turn("user", as_text(fields.take("text"), "text"))], [])
    elif any(normal_key(key) in (*_CONVERSATION_KEYS, *_PROMPT_KEYS, "text") for key in record):
        raise BadRow("the prompt is empty")
    else:
        raise BadRow(
            "no known layout: a row needs `prompt`, `question`, `instruction`, `text`, `messages`, `conversations`, "
            "or `chosen` and `rejected`, and `map_fn` can make one",
            f"its keys are {list(record)!r:.200}",
        )
    prompt = row.prompt
    if row.form != "text" and isinstance(fields.get("system"), str):
        system = as_text(fields.take("system"), "system")
        prompt = with_system(prompt, system if system.strip() else None)
    return replace(row, prompt=prompt, columns=fields.others())


def with_system(turns: list[Message], system: str | None) -> list[Message]:
    """The turns after a system turn, unless they have their own."""
    has_own = bool(turns) and turns[0]["role"] == "system"
    return turns if system is None or has_own else [turn("system", system), *turns]


def _parse_prompt(fields: _Fields, chat: bool) -> tuple[Literal["strings", "messages"], list[Message]]:
    key = fields.first_filled(*_CONVERSATION_KEYS, *_PROMPT_KEYS)
    if key is None:
        return "messages", []
    value = fields.take(key)
    if key in _CONVERSATION_KEYS or isinstance(value, list | tuple | Mapping):
        return "messages", parse_messages(value, key)
    text = as_text(value, key)
    if chat and is_transcript(text) and text.rstrip().endswith("\nAssistant:"):
        fields.trim_replies()  # The space after "Assistant:" belongs to the transcript.
        return "messages", parse_transcript(text)[:-1]
    if key == "instruction":
        context = fields.take("input")
        text += "" if context is None or _is_blank(context) else "\n\n" + as_text(context, "input")
    return "strings", [turn("user", text)]


def _parse_reply(value: Any, key: str) -> list[Message]:
    if isinstance(value, list | tuple | Mapping):
        return parse_messages(value, key)
    return [turn("assistant", as_text(value, key))]


def _parse_single(fields: _Fields, chat: bool) -> Row:
    form, turns = _parse_prompt(fields, chat)
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    if end < len(turns):
        return Row(form, turns[:end], [turns[end:]])
    # An empty completion is still the reply: the `answer` beside it is what it should have been.
    key = fields.first_filled(*_REPLY_KEYS) or next((key for key in (*_REPLY_KEYS, "answer") if key in fields), None)
    try:
        return Row(form, turns, [_parse_reply(fields.get(key), key)] if key else [])
    except BadRow:  # Such as a list of accepted answers. The row still serves as a prompt.
        return Row(form, turns, [])


def _parse_pair(fields: _Fields, chat: bool) -> Row:
    form, prompt = _parse_prompt(fields, chat)
    values = [fields.take(key) for key in _PAIR_KEYS]
    if chat and all(isinstance(value, str) and is_transcript(value) for value in values):
        sides = [parse_transcript(as_text(value, key)) for value, key in zip(values, _PAIR_KEYS, strict=True)]
    else:
        sides = [_parse_reply(value, key) for value, key in zip(values, _PAIR_KEYS, strict=True)]
        if not any(isinstance(value, list | tuple | Mapping) for value in values):
            has_prompt = prompt or any(key in fields for key in _PROMPT_KEYS)  # A blank one does not make raw text.
            return Row(form, prompt, sides) if has_prompt else _split_texts(*(side[0]["content"] for side in sides))

    # A side that opens with a reply follows the prompt. Any other repeats it, perhaps without its system turn.
    system = prompt[0]["content"] if prompt and prompt[0]["role"] == "system" else None
    chosen, rejected = (
        prompt + side if side[0]["role"] == "assistant" and side[: len(prompt)] != prompt else with_system(side, system)
        for side in sides
    )
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    replies = [chosen[shared:], rejected[shared:]]
    if not all(any(message["role"] == "assistant" for message in reply) for reply in replies):
        raise BadRow("a side of the pair has no reply")
    if not shared and not any(reply[0]["role"] == "assistant" for reply in replies):
        raise BadRow("the sides of the pair have different prompts")
    return Row("messages", chosen[:shared], replies)


def _split_texts(chosen: str, rejected: str) -> Row:
    """Two raw texts, whose prompt is the whole words that both begin with, or a transcript's whole turns."""
    shared = chosen[: shared_length(chosen, rejected)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if is_transcript(shared):
        prompt = "".join(shared.rpartition("\nAssistant:")[:2])
    replies = [[turn("assistant", text[len(prompt) :])] for text in (chosen, rejected)]
    return Row("text", [turn("user", prompt)], replies)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return isinstance(value, list | tuple) and not value

"""Recognises a row's layout, and brings every layout into one form: a prompt and its responses."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxrlhf.config import Source
from jaxrlhf.data.examples import Message
from jaxrlhf.data.fields import (
    ANSWER_KEYS,
    ANY_PROMPT_KEYS,
    CHOSEN_KEYS,
    CONVERSATION_KEYS,
    PROMPT_KEYS,
    RARER_PROMPT_KEYS,
    REJECTED_KEYS,
    REPLY_KEYS,
    TOOLS_KEYS,
    Fields,
    Part,
    is_blank,
)
from jaxrlhf.data.messages import (
    as_text,
    is_message,
    is_transcript,
    media_refusal,
    normal_key,
    parse_messages,
    parse_transcript,
    shared_length,
    turn,
)
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tool_calls import from_json, parse_tools, without_nulls

_IMAGE_FILE = re.compile(r"^data:image/|\.(png|jpe?g|gif|webp|bmp|tiff?)$", re.IGNORECASE)
_NESTED = list | tuple | Mapping
_TELLING_LENGTH = 20  # A response of so many characters does not stand in a prompt by chance.


@dataclass(frozen=True)
class Row:
    """A row of any layout."""

    form: Literal["text", "strings", "messages"]
    """How it was written: raw text, a prompt and responses as strings, or a conversation."""
    prompt: list[Message]
    """Raw text and a string prompt are held as a user turn."""
    replies: list[list[Message]]
    """None, one, or the chosen and the rejected. A side of a pair can run over several turns."""
    columns: dict[str, Any] = field(default_factory=dict)
    """What rewards get. One that holds a single response is among them, as rewards may check against it."""
    parts: dict[str, Part | None] = field(default_factory=dict)
    """What each of the record's columns went into."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """`tools`, and variables for the chat template."""
    final_turns: list[Message] = field(default_factory=list)
    """The assistant turns that the prompt's own column ended in. They are not in `prompt`."""
    prefill: str = ""
    """What the prompt gave of each response's beginning."""
    learns_prompt: bool = True
    """Whether assistant turns within the prompt have loss. They do not where the response is a column of its own."""
    notes: set[str] = field(default_factory=set, compare=False)
    """What a stage did to the row that the user should hear of. Each goes on from "3 rows"."""


def names_a_prompt(keys: Iterable[Any]) -> bool:
    return any(normal_key(key) in (*ANY_PROMPT_KEYS, *CHOSEN_KEYS) for key in keys)


def parse_row(record: Any, *, chat: bool = True, from_arrow: bool = False) -> Row:
    """Raises `BadRow` if the record has no known layout. Without `chat`, a transcript stays the string that it is."""
    if isinstance(record, list | tuple):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise BadRow("not an object or a list of messages", f"it is {record!r:.60}")
    request = record.get("input")
    if isinstance(request, Mapping) and "messages" in request:  # OpenAI's preference format.
        record = {key: value for key, value in record.items() if key != "input"} | dict(request)
    _refuse_images(record)
    fields = Fields(record, from_arrow)
    chosen = fields.first(*CHOSEN_KEYS)
    rejected = fields.first(*REJECTED_KEYS)
    prompt_key = _prompt_key(fields)
    if chosen and rejected and fields.first_filled(chosen, rejected):
        row = _parse_pair(fields, chat, chosen, rejected)
    elif prompt_key:
        row = _parse_single(fields, chat, prompt_key)
        if rejected and fields.first_filled(rejected) and row.replies:  # As ms-swift writes a pair.
            other = _after(row.prompt, _parse_reply(fields, rejected, "rejected"))
            row = replace(row, replies=[*row.replies, other])
    elif fields.first_filled("text"):
        row = Row("text", [turn("user", as_text(fields.take("text"), "text"))], [])
    elif any(normal_key(key) in ANY_PROMPT_KEYS for key in record):
        raise BadRow("the prompt is empty")
    else:
        raise BadRow(
            "no known layout: a row needs `prompt`, `question`, `instruction`, `input`, `query`, `problem`, `text`, "
            "`messages`, `conversations`, or `chosen` and `rejected`. Rename other columns with a `map_fn`, as in "
            'Source(..., map_fn=lambda row: {"prompt": row["Subject"]})',
            f"its keys are {list(record)!r:.200}",
        )
    if row.form != "text":
        row = replace(row, prompt=_with_system_column(row.prompt, fields), template_options=_template_options(fields))
    return replace(row, columns=fields.columns(), parts=fields.parts())


def needs_prompt(agent: Callable[..., Any] | None) -> bool:
    """Whether each row must have a prompt. An agent may make its own."""
    if agent is None:
        return True
    parameter = inspect.signature(agent).parameters.get("prompt")
    return parameter is not None and parameter.default is parameter.empty


def parse_row_of(source: Source, record: Any, from_arrow: bool = False) -> Row:
    """Parses a record of this source. An agent may ask for any column, so it also gets those that made the prompt."""
    if not (source.agent and isinstance(record, Mapping)):
        return parse_row(record, chat=source.chat, from_arrow=from_arrow)
    fields = Fields(record, from_arrow)
    fields.take("prompt", None)
    try:
        row = parse_row(record, chat=source.chat, from_arrow=from_arrow)
    except BadRow:
        if needs_prompt(source.agent) or fields.first_filled("prompt", *CONVERSATION_KEYS):
            raise
        options = _template_options(fields)
        row = Row("messages", [], [], parts=fields.parts(), template_options=options)
    return replace(row, form="strings" if row.form == "text" else row.form, columns=fields.columns())


def _refuse_images(record: Mapping[Any, Any]) -> None:
    """Without its image, the prompt asks about nothing. Other text in such a column may name a container."""
    for key, value in record.items():
        if normal_key(key) in ("image", "images"):
            first = next(iter(value), None) if isinstance(value, list | tuple) else value
            is_plain = isinstance(first, str | int | float | None) or (isinstance(first, Mapping) and not first)
            if not is_plain or _IMAGE_FILE.search(str(first)):
                raise media_refusal(f"it is in the column `{key}`", "image")


def with_system(turns: list[Message], system: str | None) -> list[Message]:
    """The turns after a system turn, unless they have their own."""
    has_own = bool(turns) and turns[0]["role"] == "system"
    return turns if system is None or has_own else [turn("system", system), *turns]


def _with_system_column(turns: list[Message], fields: Fields) -> list[Message]:
    for key in ("system", "system_prompt", "system_message"):
        system = fields.get(key)
        if isinstance(system, str):
            turns = with_system(turns, None if is_blank(system) else as_text(system, key))
            if key == "system":
                fields.take(key)
            fields.use(key, "prompt" if turns[:1] == [turn("system", system)] else None)
    return turns


def _template_options(fields: Fields) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(fields.get("enable_thinking"), bool):  # As verl has it.
        options["enable_thinking"] = fields.use("enable_thinking")
    key = fields.first_filled("chat_template_kwargs")
    if key:
        variables = from_json(fields.use(key), f"`{key}`")
        if not isinstance(variables, Mapping):
            raise BadRow(f"`{key}` is not an object", f"it is {variables!r:.60}")
        options |= without_nulls(variables)
    key = fields.first_filled(*TOOLS_KEYS)
    if key:
        tools = parse_tools(fields.get(key), fields.from_arrow)
        if tools is not None:
            fields.use(key)
        if tools:
            options["tools"] = tools
    return options


def _prompt_key(fields: Fields) -> str | None:
    """The key that holds the prompt. None if the row is raw text, or has no prompt."""
    usual = fields.first_filled(*CONVERSATION_KEYS, *PROMPT_KEYS)
    rarer = fields.first_filled(*RARER_PROMPT_KEYS)
    if usual or not fields.first_filled("text"):
        return usual or rarer
    reply = fields.get(fields.first_filled(*REPLY_KEYS))
    if reply is None:
        return None
    is_whole_row = str(reply).strip() in str(fields.get("text")) and (rarer or len(str(reply)) >= _TELLING_LENGTH)
    return None if is_whole_row else rarer or "text"


def _parse_prompt(fields: Fields, chat: bool, key: str | None) -> tuple[Literal["strings", "messages"], list[Message]]:
    if key is None:
        return "messages", _earlier_turns(fields)
    value = fields.use(key) if key in RARER_PROMPT_KEYS else fields.take(key)
    if key in CONVERSATION_KEYS or isinstance(value, _NESTED):
        return "messages", parse_messages(value, key, fields.from_arrow)
    text = as_text(value, key)
    if chat and is_transcript(text) and text.rstrip().endswith("\nAssistant:"):
        fields.trim_replies()  # The space after "Assistant:" belongs to the transcript.
        return "messages", parse_transcript(text)[:-1]
    if key == "instruction":
        fields.take("input", None)
    for other in ("input", "context"):
        passage = None if other == key else _passage(fields.get(other), other)
        if not passage:
            continue
        if key != "instruction" and _stands_in(passage, text):  # A `prompt` may be made of the other columns.
            fields.use(other, None)
        else:
            text += "\n\n" + passage
            fields.use(other, "prompt")
    earlier = _earlier_turns(fields)
    return "messages" if earlier else "strings", [*earlier, turn("user", text)]


def _passage(value: Any, key: str) -> str | None:
    """A text or a list of texts, as one."""
    texts = value if isinstance(value, list | tuple) else [value]
    if is_blank(value) or not all(isinstance(text, str | int | float) and not isinstance(text, bool) for text in texts):
        return None
    return "\n\n".join(as_text(text, key) for text in texts)


def _stands_in(passage: str, text: str) -> bool:
    passage = passage.strip()
    return passage in text and (len(passage) >= _TELLING_LENGTH or f"\n{passage}\n" in f"{text}\n")


def _earlier_turns(fields: Fields) -> list[Message]:
    """From `history`, as messages or as [question, answer] lists, or from a `context` of messages."""
    context = fields.get("context")
    if isinstance(context, list | tuple) and context and is_message(context[0]):
        return parse_messages(fields.use("context"), "context", fields.from_arrow)
    history = fields.get("history")
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = from_json(history, "`history`")
    if not (isinstance(history, list | tuple) and all(isinstance(item, _NESTED) for item in history)):
        return []
    fields.use("history")
    if any(isinstance(item, list | tuple) and len(item) != 2 for item in history):
        raise BadRow("`history` is not a list of [question, answer] pairs", f"it is {history!r:.60}")
    items = [item if isinstance(item, Mapping) else {"user": item[0], "assistant": item[1]} for item in history]
    return parse_messages(items, "history", fields.from_arrow) if items else []


def _parse_reply(fields: Fields, key: str, part: Part) -> list[Message]:
    value = fields.get(key)
    if isinstance(value, _NESTED):
        turns = parse_messages(value, key, fields.from_arrow)
    else:
        turns = [turn("assistant", as_text(value, key))]
    fields.use(key, part)
    return turns


def _parse_single(fields: Fields, chat: bool, key: str) -> Row:
    form, turns = _parse_prompt(fields, chat, key)
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    if end == 1 and is_blank(turns[0]["content"]) and len(turns) == 2 and key == "conversation":
        return Row("text", [turn("user", turns[1]["content"])], [])  # XTuner's form of pretraining text.
    if end < len(turns):
        name = None if key in CONVERSATION_KEYS else fields.first_filled(*REPLY_KEYS)
        reply = _reply_or_none(fields, name) if name else None
        if reply and reply[-1] != turns[-1]:
            return _following(form, turns, [reply])
        return Row(form, turns[:end], [turns[end:]], final_turns=turns[end:])
    # An empty completion is still the response: the `answer` beside it is what it should have been.
    name = (
        fields.first_filled(*REPLY_KEYS)
        or fields.first(*REPLY_KEYS)
        or fields.first_filled(*ANSWER_KEYS)
        or fields.first("answer")
    )
    reply = _reply_or_none(fields, name) if name else None
    if not reply:
        return Row(form, turns, [])
    return Row(form, turns, [_after(turns, reply)], learns_prompt=fields.is_used("history"))


def _reply_or_none(fields: Fields, key: str) -> list[Message] | None:
    try:
        return _parse_reply(fields, key, "reply")
    except BadRow:  # Such as a list of accepted answers. The row still serves as a prompt.
        return None


def _after(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The response without the prompt, if the response's column repeats it."""
    return reply[len(prompt) :] if len(reply) > len(prompt) and reply[: len(prompt)] == prompt else reply


def _following(form: Any, turns: list[Message], replies: list[list[Message]]) -> Row:
    """Responses to a prompt that ends in an assistant's turn. They go on with it, unless it has called a tool."""
    last = turns[-1]
    if "tool_calls" in last or any(reply[0]["role"] != "assistant" for reply in replies):
        return Row(form, turns, replies, learns_prompt=False)
    whole = [[last | first | {"content": last["content"] + first["content"]}, *rest] for first, *rest in replies]
    return Row(form, turns[:-1], whole, final_turns=[last], prefill=last["content"], learns_prompt=False)


def _parse_pair(fields: Fields, chat: bool, *keys: str) -> Row:
    key = fields.first_filled(*CONVERSATION_KEYS, *PROMPT_KEYS, *RARER_PROMPT_KEYS)
    form, prompt = _parse_prompt(fields, chat, key)
    parts: tuple[Part, Part] = ("reply", "rejected")
    values = [fields.take(name, part) for name, part in zip(keys, parts, strict=True)]
    if chat and all(isinstance(value, str) and is_transcript(value) for value in values):
        sides = [parse_transcript(as_text(value, name)) for value, name in zip(values, keys, strict=True)]
    else:
        sides = [_parse_reply(fields, name, part) for name, part in zip(keys, parts, strict=True)]
        if not any(isinstance(value, _NESTED) for value in values) and not prompt and not fields.first(*PROMPT_KEYS):
            return _split_texts(*(side[0]["content"] for side in sides))  # A blank prompt does not make raw text.
    if all(side[0]["role"] == "assistant" for side in sides) and prompt and prompt[-1]["role"] == "assistant":
        if key not in CONVERSATION_KEYS and all(side[: len(prompt)] != prompt for side in sides):
            return _following(form, prompt, sides)
        if any(side == prompt[-1:] for side in sides):  # The prompt's last turn repeats the chosen side.
            prompt = prompt[:-1]
    if not any(isinstance(value, _NESTED) or (chat and is_transcript(str(value))) for value in values):
        return Row(form, prompt, sides, learns_prompt=fields.is_used("history"))
    return _parting(prompt, sides)


def _parting(prompt: list[Message], sides: list[list[Message]]) -> Row:
    """A pair of conversations, whose prompt is the turns that they share.

    A side that opens with a response follows the prompt. Any other repeats it, perhaps without its system turn.
    """
    system = prompt[0]["content"] if prompt and prompt[0]["role"] == "system" else None
    follows = [side[0]["role"] == "assistant" and side[: len(prompt)] != prompt for side in sides]
    chosen, rejected = (
        prompt + side if after else with_system(side, system) for side, after in zip(sides, follows, strict=True)
    )
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    replies = [chosen[shared:], rejected[shared:]]
    if not all(any(message["role"] == "assistant" for message in reply) for reply in replies):
        raise BadRow("a side of the pair has no response")
    if not shared and not any(reply[0]["role"] == "assistant" for reply in replies):
        raise BadRow("the sides of the pair have different prompts")
    return Row("messages", chosen[:shared], replies, learns_prompt=not follows[0])


def _split_texts(chosen: str, rejected: str) -> Row:
    """Two raw texts, whose prompt is the whole words that both begin with, or a transcript's whole turns."""
    shared = chosen[: shared_length(chosen, rejected)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if is_transcript(shared):
        prompt = "".join(shared.rpartition("\nAssistant:")[:2])
    replies = [[turn("assistant", text[len(prompt) :])] for text in (chosen, rejected)]
    return Row("text", [turn("user", prompt)], replies)

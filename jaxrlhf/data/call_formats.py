"""How models write tool calls. A call is read only if all of its text is accounted for.

Transformers' parser would not do: it passes over what it cannot match, ends a call at a tag inside a string, and gives
up a whole turn for one broken call.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from jaxrlhf.data.call_values import Cursor, unique

# A call as {"name": ..., "arguments": ...}, which is yet to be checked. None stands for one that cannot be read.
Written = Any

_REASONING = r"(?s:<think>(?P<think>.*?)(?:</think>|\Z)|\[THINK\](?P<bracketed>.*?)(?:\[/THINK\]|\Z))"
_JSON_NAME = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)"'
_JSON_HEAD = rf'{_JSON_NAME},\s*"(?:arguments|parameters)":'
_NAME = r"[\w.-]+"
CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class CallFormat(NamedTuple):
    opener: str
    read: Callable[[Cursor, "CallFormat"], Iterator[Written]]  # From after the opener to after the closer.
    closer: str
    values_are_text: bool = False  # Only the tool's schema tells 3 from "3".
    may_be_bare: bool = False  # A turn that begins with a call's JSON needs no opener.

    @property
    def boundary(self) -> str:
        """Where a broken call ends."""
        return f"{self.closer}|(?={self.opener})"


class Piece(NamedTuple):
    field: str  # "content", "reasoning_content" or "tool_calls".
    text: str
    calls: tuple[Written, ...] = ()


def pieces_of(text: str, form: CallFormat | None, tool_names: Collection[str]) -> Iterator[Piece]:
    """All of a turn, in order. Without a format, only its reasoning is set apart."""
    cursor = Cursor(text)
    starts = [_REASONING]
    if form:
        starts.append(form.opener)
    if form and form.may_be_bare and _is_bare_call(text, tool_names):
        starts.append(r"\A")
    while cursor.position < len(text):
        content, found = cursor.find("|".join(starts))
        yield Piece("content", content)
        if found and found.lastgroup:
            yield Piece("reasoning_content", found[found.lastgroup])
        elif found and form:
            calls = tuple(_calls(cursor, form))
            yield Piece("tool_calls", text[found.start() : cursor.position], calls)


def _calls(cursor: Cursor, form: CallFormat) -> Iterator[Written]:
    try:
        yield from form.read(cursor, form)
    except (ValueError, RecursionError):
        cursor.find(form.boundary)
        yield None


def _is_bare_call(text: str, tool_names: Collection[str]) -> bool:
    """Whether it opens with a call, not a JSON answer. A call names a tool, or has only a name and arguments."""
    cursor = Cursor(text)
    cursor.skip(r"\[")
    start = cursor.text[cursor.position :].lstrip()
    try:
        value = cursor.json()
    except (ValueError, RecursionError):
        named = re.match(_JSON_NAME, start)
        return bool(named and named["name"] in tool_names) or bool(re.match(_JSON_HEAD + r"\s*\{", start))
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return False
    has_arguments = isinstance(value.get("parameters", value.get("arguments")), dict)
    return value["name"] in tool_names or (has_arguments and value.keys() <= CALL_KEYS)


def _several(
    cursor: Cursor, form: CallFormat, read_one: Callable[[], Written], *, between: str, restart: str, end: str
) -> Iterator[Written]:
    """Reads a series of calls. One is sound only if `between` or `end` follows. After a broken one, finds `restart`."""
    is_over = False
    while not is_over:
        try:
            call = read_one()
            is_over = bool(cursor.skip(end))
            if not is_over:
                cursor.take(between)
        except ValueError:
            call = None
            _, found = cursor.find(f"(?P<restart>{restart})|{form.boundary}")
            is_over = not (found and found["restart"])
        yield call


def _json_call(cursor: Cursor, form: CallFormat) -> Iterator[Written]:
    call = cursor.json()
    cursor.take(form.closer)
    yield call


def _json_calls(cursor: Cursor, form: CallFormat) -> Iterator[Written]:
    end = rf"\]\s*(?:{form.closer})" if cursor.skip(r"\[") else form.closer
    between = rf'[,;]?\s*(?=\{{\s*"(?:{"|".join(sorted(CALL_KEYS))})")'
    return _several(cursor, form, cursor.json, between=between, restart=rf"\}}\s*[,;]\s*(?={_JSON_HEAD})", end=end)


def _python_calls(cursor: Cursor, form: CallFormat) -> Iterator[Written]:
    def argument() -> tuple[str, Any]:
        name = cursor.take(rf"({_NAME})\s*=")[1]
        return name, cursor.literal()

    def call() -> Written:
        name = cursor.take(rf"({_NAME})\(")[1]
        return {"name": name, "arguments": unique(cursor.items(argument, r"\)"))}

    head = rf"(?={_NAME}\()"
    return _several(cursor, form, call, between=rf",?\s*{head}", restart=rf"\)\n{head}", end=form.closer)


def _named(header: str, read_arguments: Callable[[Cursor], Any]) -> Callable[[Cursor, CallFormat], Iterator[Written]]:
    """A reader of calls that are a header and then the arguments. The header's first group is the name."""

    def read(cursor: Cursor, form: CallFormat) -> Iterator[Written]:
        name = cursor.take(header)[1]
        arguments = read_arguments(cursor)
        cursor.take(form.closer)
        yield {"name": name, "arguments": arguments}

    return read


def _tagged_value(cursor: Cursor, closer: str, tags: str) -> str:
    """The text up to `closer`. It may not hold an argument's tag, as a closing tag may then have been forgotten."""
    start = cursor.position
    value, found = cursor.find(closer)
    if not found or re.search(tags, value):
        cursor.position = start
        cursor.find("(?=</tool_call>)")  # A call that begins before that is inside this one.
        raise ValueError("A value is not closed.")
    return value


def _xml_arguments(cursor: Cursor) -> dict[str, Any]:
    pairs = []
    while key := cursor.skip(r"<parameter=([^<>\n]+)>"):
        value = _tagged_value(cursor, "</parameter>", r"(?m)<parameter[=\s>]|^\S*=[\w.-]+>$")
        pairs.append((key[1], value.removeprefix("\n").removesuffix("\n")))
    cursor.take("</function>")
    return unique(pairs)


def _glm_arguments(cursor: Cursor) -> dict[str, Any]:
    pairs = []
    while key := cursor.skip(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>"):
        pairs.append((key[1], _tagged_value(cursor, "</arg_value>", "</?arg_key>|<arg_value>")))
    return unique(pairs)


CALL_FORMATS = {
    "Hermes-style JSON": CallFormat("<tool_call>", _json_call, "</tool_call>"),
    "Qwen's XML": CallFormat(
        "<tool_call>", _named(r"<function=([^<>\n]+)>", _xml_arguments), "</tool_call>", values_are_text=True
    ),
    "GLM": CallFormat("<tool_call>", _named(r"([^<\s]+)", _glm_arguments), "</tool_call>", values_are_text=True),
    "Llama 3": CallFormat(r"<\|python_tag\|>", _json_calls, r"<\|eom_id\|>|\Z", may_be_bare=True),
    "Mistral": CallFormat(
        r"\[TOOL_CALLS\]", _named(r"([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", Cursor.json), r"(?=\[TOOL_CALLS\])|\Z"
    ),
    "Mistral's list": CallFormat(r"\[TOOL_CALLS\]", _json_calls, r"(?=\[TOOL_CALLS\])|\Z"),
    "gpt-oss": CallFormat(
        r"<\|channel\|>to=", _named(r"(?:functions\.)?([^\s<]+) <\|message\|>", Cursor.json), r"<\|end\|>"
    ),
    "Gemma 4": CallFormat(r"<\|tool_call>", _named(r"call:([^\s{<]+)", Cursor.literal), r"<tool_call\|>"),
    "Olmo 3": CallFormat("<function_calls>", _python_calls, "</function_calls>"),
    "Phi-4-mini": CallFormat(r"<\|tool_call\|>", _json_calls, r"<\|/tool_call\|>|\Z", may_be_bare=True),
}

"""Finds each turn's content, reasoning and calls in a rendered conversation, with any template and in linear time.

Searching for them would not do, as templates trim, reorder and cut them. So the conversation is rendered a second time
with a marker around each, and the markers' places are carried over to the real text.
"""

import bisect
import difflib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import REASONING_KEYS
from jaxrlhf.data.template import END_THINK, THINK, Template, reasoning_of, renamed, split_reasoning

_OPEN, _CLOSE = "\U000f0a13", "\U000f0a14"  # Private-use characters pass through text filters.
_MARKER = re.compile(rf"{_OPEN}(\d+){_CLOSE}")
_WORD = re.compile(r"\w+|\W")


@dataclass
class Places:
    """Where a turn's pieces are: "start" and "end" of its content, "reasoning", and "call 0" and so on."""

    found: dict[str, int] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)


def locate(template: Template, turns: list[Message], text: str) -> list[Places]:
    pieces: list[tuple[int, str]] = []

    def marker(index: int, piece: str) -> str:
        pieces.append((index, piece))
        return f"{_OPEN}{len(pieces) - 1}{_CLOSE}"

    marked = template.render([_marked(message, index, marker) for index, message in enumerate(turns)])
    between = _MARKER.split(marked)
    offsets = list(itertools.accumulate(map(len, between[:-1:2])))
    unmarked = "".join(between[::2])
    if unmarked != text:  # The template looks at how some content begins or ends.
        offsets = _carried_over(offsets, unmarked, text)
    places = [Places() for _ in turns]
    for number, offset in zip(between[1::2], offsets, strict=True):
        index, piece = pieces[int(number)]
        places[index].found.setdefault(piece, offset)
    for index, piece in pieces:
        if piece not in places[index].found:
            places[index].missing.add(piece)
    return places


def _marked(message: Message, index: int, marker: Callable[[int, str], str]) -> Message:
    """The message with markers. They stand inside any white space, so a template trims the text as it did before."""

    def opened(text: str, piece: str, after: str = "") -> str:
        body = text.lstrip().removeprefix(after).lstrip()
        return text.removesuffix(body) + marker(index, piece) + body

    is_assistant = message["role"] == "assistant"
    reasoning, answer = split_reasoning(message["content"]) if is_assistant else ("", message["content"])
    if reasoning.replace(THINK, "").replace(END_THINK, "").strip():
        reasoning = opened(reasoning, "reasoning", after=THINK)
    body = answer.rstrip()
    if body:
        answer = opened(body, "start") + marker(index, "end") + answer[len(body) :]
    changes: Message = {"content": reasoning + answer}
    own = reasoning_of(message) if is_assistant else None
    if own:
        changes |= dict.fromkeys(message.keys() & set(REASONING_KEYS), opened(own, "reasoning"))
    calls = message.get("tool_calls")
    if calls:
        changes["tool_calls"] = [
            renamed(call, marker(index, f"call {n}")) if isinstance(call, dict) else call
            for n, call in enumerate(calls)
        ]
    return message | changes


def _carried_over(offsets: list[int], source: str, target: str) -> list[int]:
    """For each offset into `source`, the matching offset into `target`, which is a similar text."""
    source_words = _WORD.findall(source)
    target_words = _WORD.findall(target)
    source_starts = [0, *itertools.accumulate(map(len, source_words))]
    target_starts = [0, *itertools.accumulate(map(len, target_words))]
    spans = [(0, 0, 0)]  # Of equal text: its start in the source, its start in the target, and its length.
    for block in difflib.SequenceMatcher(None, source_words, target_words).get_matching_blocks()[:-1]:
        start = source_starts[block.a]
        spans.append((start, target_starts[block.b], source_starts[block.a + block.size] - start))

    def carried(offset: int) -> int:
        origin, place, size = spans[bisect.bisect_right(spans, offset, key=lambda span: span[0]) - 1]
        return place + min(offset - origin, size)

    return list(map(carried, offsets))

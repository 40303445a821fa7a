"""How models mark their reasoning. Rewards get it in `<think>` tags, also from models that write it in a channel."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrlhf.data.template import END_THINK, THINK, opened_reasoning
from jaxrlhf.data.tokenizer import Tokenizer

CONTEXT_TOKENS = 32  # Before a turn, in which the template may have opened its reasoning.
_TAG = re.compile(rf"{THINK}|{END_THINK}")
_TURN_HEADER = re.compile(r"[>\]]\s*(\w+\n)?\s*\Z")
_HARMONY_MESSAGE = re.compile(
    r"(?P<header>(?:<\|start\|>|<\|channel\|>|\A ?to=).*?)(?:<\|message\|>|\Z)"
    r"(?P<body>.*?)(?P<end><\|end\|>|(?=<\|start\|>|<\|channel\|>)|\Z)",
    re.DOTALL,
)
_GEMMA_THOUGHT = re.compile(r"<\|channel>(?:thought)?(?P<body>.*?)(?P<end><channel\|>|\Z)", re.DOTALL)


class ReasoningStyle(NamedTuple):
    tags: re.Pattern[str]  # Its group `open` begins reasoning, and any other match ends it.
    endings: tuple[str, ...]  # No reasoning ends without one of these.
    from_channels: Callable[[str], str] | None = None


def style_of(tokenizer: Tokenizer) -> ReasoningStyle:
    if tokenizer.hides("<|channel|>") and tokenizer.hides("<|message|>"):
        return _HARMONY
    return _GEMMA if tokenizer.hides("<|channel>") else _TAGGED


def with_think_tags(tokenizer: Tokenizer, before: Sequence[int], ids: Sequence[int]) -> str:
    """A turn as `Tokenizer.spell_exactly` gives it, from the start of any reasoning that the template has opened."""
    prefix = tokenizer.spell_exactly(before[-CONTEXT_TOKENS:])
    text = tokenizer.spell_exactly(ids)
    from_channels = style_of(tokenizer).from_channels
    if not from_channels:
        return opened_reasoning(prefix) + text
    opened = re.search(r"(<\|channel\|>analysis<\|message\|>|<\|channel>thought)\s*\Z", prefix)
    return from_channels(opened[0] + text if opened else text)


def turn_text(tokenizer: Tokenizer, before: Sequence[int], ids: Sequence[int]) -> str:
    """A turn as `with_think_tags` gives it, but without special tokens."""
    if style_of(tokenizer).from_channels:
        return tokenizer.without_special(with_think_tags(tokenizer, before, ids))
    return _opened_by(tokenizer, tuple(before[-CONTEXT_TOKENS:])) + tokenizer.decode(ids)


@functools.lru_cache(4096)  # A group's samples have one prompt.
def _opened_by(tokenizer: Tokenizer, before: tuple[int, ...]) -> str:
    return opened_reasoning(tokenizer.spell(before))


def ends_in_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the template or a prefill has opened reasoning. A tag that an instruction only mentions does not."""
    text = tokenizer.spell_exactly(prompt)
    tags = list(style_of(tokenizer).tags.finditer(text))
    if not (tags and tags[-1]["open"]):
        return False
    before = text[: tags[-1].start()]
    after = text[tags[-1].end() :]
    is_last_turn = tokenizer.escape(after) == after
    return not after.strip() or (is_last_turn and bool(_TURN_HEADER.search(before[-100:])))


def _thought(body: str, is_closed: bool) -> str:
    """A channel's text in `<think>` tags. Such tags inside it are removed, as they do not end the reasoning."""
    return THINK + _TAG.sub(" ", body) + (END_THINK if is_closed else "")


def _from_harmony(text: str) -> str:
    """Rewrites gpt-oss's channels with `<think>` tags. A call keeps a short header, which `call_formats` looks for."""

    def rewritten(message: re.Match[str]) -> str:
        is_last = message.end() == len(text)
        recipient = re.search(r"\bto=[^\s<]*", message["header"])
        if recipient:
            return f"<|channel|>{recipient[0]} <|message|>{message['body']}<|end|>"
        if re.search(r"<\|channel\|>\s*analysis", message["header"]):
            return _thought(message["body"], is_closed=bool(message["end"]) or not is_last)
        return message["body"] + ("" if is_last else "\n")

    return _HARMONY_MESSAGE.sub(rewritten, text)


def _from_gemma(text: str) -> str:
    return _GEMMA_THOUGHT.sub(lambda thought: _thought(thought["body"], is_closed=bool(thought["end"])), text)


_TAGGED = ReasoningStyle(re.compile(r"(?P<open><think>|\[THINK\])|</think>|\[/THINK\]"), (END_THINK, "[/THINK]"))
_GEMMA = ReasoningStyle(re.compile(r"(?P<open><\|channel>)|<channel\|>"), ("<channel|>",), _from_gemma)
# Headers count as reasoning, up to the one that opens an answer or a call.
_HARMONY = ReasoningStyle(
    re.compile(
        r"<\|channel\|>(?:final|commentary)[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"
        r"|(?P<open><\|start\|>|<\|channel\|>)"
    ),
    ("<|message|>",),
    _from_harmony,
)

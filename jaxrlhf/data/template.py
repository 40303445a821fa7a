"""Gives a chat template each conversation in the form that it reads, and checks that nothing was left out."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import REASONING_KEYS, shared_length, turn
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tokenizer import ESCAPE, PLACEHOLDER, TemplateRefusal, Tokenizer
from jaxrlhf.data.tool_calls import function_of

THINK = "<think>"
END_THINK = "</think>"
_QUESTION = turn("user", "Hello")
_NAME = "probe_tool"
# Tags, bracketed words, single white-space characters and other runs. The text between turns is never cut inside one.
_ATOM = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\s|[^\s<[]+|.", re.DOTALL)


class CallStyle(NamedTuple):
    """How a template wants a tool call, and the text that ends one. Templates differ in all three."""

    empty_content: str | None = ""
    string_arguments: bool = False
    end: str | None = None


@dataclass(frozen=True)
class Template:
    """A tokenizer's chat template, with a row's tools and variables."""

    tokenizer: Tokenizer
    options: dict[str, Any]

    def render(self, turns: Sequence[Message], **how: bool) -> str:
        """Special tokens outside the assistant's turns come out escaped, which `Tokenizer.encode` keeps as text."""
        return self.tokenizer.render([self._adapted(message) for message in turns], **self._escaped_options, **how)

    @functools.cached_property
    def _escaped_options(self) -> dict[str, Any]:
        if "tools" not in self.options:
            return self.options
        schemas = json.dumps(self.options["tools"], ensure_ascii=False, default=str)
        return self.options | {"tools": json.loads(self.tokenizer.escape(schemas))}

    def escapes(self, turns: Sequence[Message]) -> bool:
        """Whether any special token in these turns or the tools is kept as text."""
        texts = [message["content"] for message in turns if message["role"] != "assistant"]
        return any(self.tokenizer.escape(text) != text for text in (*texts, str(self.options.get("tools", ""))))

    def render_prefilled(self, turns: Sequence[Message]) -> str:
        """The conversation up to the end of its final turn's text, for the model to go on with."""
        content = turns[-1]["content"]
        if not is_mid_reasoning(content):
            return self.render_whole(turns, continue_final_message=True)
        # A template would take reasoning that has not ended for an answer.
        text = self.render_whole(turns[:-1], for_reply=True)
        if text.rstrip().endswith(END_THINK):
            raise self.leaves_out("the reasoning, as thinking is off: see chat_template_kwargs")
        if text.rstrip().endswith(THINK):
            content = content.lstrip().removeprefix(THINK).lstrip()
        return text + content

    def strips_last_reasoning(self, turns: Sequence[Message]) -> bool:
        inline = split_reasoning(turns[-1]["content"])[0].replace(THINK, "").replace(END_THINK, "")
        reasoning = (reasoning_of(turns[-1]) or inline).strip()
        return bool(reasoning) and reasoning not in self.render(turns)

    def render_whole(self, turns: Sequence[Message], **how: bool) -> str:
        """Raises `BadRow` unless every turn's content and calls are in the text. Reasoning may be left out."""
        text = self.render(turns, **how)
        plain = text.replace(ESCAPE, "")
        self.require_tools()
        for message in turns:
            answer = split_reasoning(message["content"])[1] if message["role"] == "assistant" else message["content"]
            calls = message.get("tool_calls", ())
            # A template may write content as JSON, or take a switch out of it. Rendering a change of it then tells.
            if answer.strip() not in plain and self._ignores(turns, message, {"content": PLACEHOLDER}, text, how):
                raise self.leaves_out(f"a {message['role']} turn's content")
            for index, call in enumerate(calls):
                if not function_of(call):
                    continue
                changed = list(calls)
                changed[index] = renamed(call, PLACEHOLDER)
                if self._ignores(turns, message, {"tool_calls": changed}, text, how):
                    raise self.leaves_out("a tool call")
        return text

    def _ignores(
        self, turns: Sequence[Message], one: Message, change: Message, text: str, how: dict[str, bool]
    ) -> bool:
        """Whether the turns still render as `text` when `one` of them has this change."""
        return self.render([message | change if message is one else message for message in turns], **how) == text

    def require_tools(self) -> None:
        """Raises `BadRow` if the template leaves out the tools."""
        tools = self.options.get("tools")
        if tools:
            # Only a question is rendered, as a conversation could have a tool's name from a call of it.
            text = self.render([_QUESTION])
            if any(str(tool["function"].get("name")) not in text for tool in tools):
                raise self.leaves_out("the `tools`")

    def leaves_out(self, what: str) -> BadRow:
        return BadRow(f"the chat template of {self.tokenizer.name} leaves out {what}")

    def opening(self, before: Sequence[Message]) -> list[str]:
        """The atoms that stand between these turns and the first token that a model writes after them."""
        closed = self.render(before, for_reply=False)
        opened = self.render(before, for_reply=True)
        if closed != opened:
            shared = shared_length(closed, opened)
            tag = re.search(r"<[^<>\s]*\Z", opened[max(shared - 50, 0) : shared])  # Each may go on with its own tag.
            if tag:
                shared -= len(tag[0])
            return _ATOM.findall(opened[shared:])
        tail = self.render([*before[:-1], before[-1] | {"content": PLACEHOLDER}]).rpartition(PLACEHOLDER)[2]
        atoms = _ATOM.findall(tail)  # With no generation prompt, the last turn's own end is what opens the response.
        last_filled = max((place for place, atom in enumerate(atoms) if atom.strip()), default=0)
        return atoms[last_filled:]

    def _adapted(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message | {"content": self.tokenizer.escape(message["content"])}
        reasoning = reasoning_of(message)
        if not reasoning and END_THINK in message["content"] and _doubles_reasoning(self.tokenizer, self._identity):
            inline, answer = split_reasoning(message["content"])
            reasoning = inline.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
            message = message | {"content": answer.lstrip()}
        if reasoning and self.reasoning_key:
            message = message | {self.reasoning_key: reasoning}
        return _in_style(message, self.call_style) if "tool_calls" in message else message

    @property
    def reasoning_key(self) -> str | None:
        """The field of a message that the template takes its reasoning from, if any."""
        return _reasoning_key(self.tokenizer, self._identity)

    @property
    def call_style(self) -> CallStyle:
        return _call_style(self.tokenizer, self._identity)

    @property
    def _identity(self) -> tuple[str, str]:
        variables = {name: value for name, value in self.options.items() if name != "tools"}
        return str(self.tokenizer.hf.chat_template), json.dumps(variables, sort_keys=True, default=str)

    def has_written(self, text: str) -> bool:
        """Whether a string is a conversation in this template already: it opens as one, and has a response's header."""
        heads, seam = _outline(self.tokenizer, self._identity)
        if not seam or seam not in text:
            return False
        return text.lstrip().removeprefix(self.tokenizer.hf.bos_token or "").lstrip().startswith(heads)


def reasoning_of(message: Message) -> str | None:
    """The reasoning that a message holds in a field of its own, as against inside its content."""
    for key in REASONING_KEYS:
        text = message.get(key)
        if isinstance(text, str) and text.strip():
            return text
    return None


def split_reasoning(content: str) -> tuple[str, str]:
    """Up to and with the last `</think>`, and the rest."""
    *reasoning, answer = content.rpartition(END_THINK)
    return "".join(reasoning), answer


def opened_reasoning(prompt: str) -> str:
    """The `<think>` that a generation prompt ends in, if any."""
    found = re.search(rf"{THINK}\s*\Z", prompt)
    return found[0] if found else ""


def is_mid_reasoning(content: str) -> bool:
    return content.lstrip().startswith(THINK) and END_THINK not in content


def renamed(call: Any, suffix: str) -> Any:
    function = function_of(call)
    return call | {"function": function | {"name": function["name"] + suffix}} if function else call


def _in_style(message: Message, style: CallStyle) -> Message:
    def styled(call: Any) -> Any:
        function = function_of(call) if style.string_arguments else None
        if not function:
            return call
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return message | {
        "content": message["content"] or style.empty_content,
        "tool_calls": list(map(styled, message["tool_calls"])),
    }


def _probes(tokenizer: Tokenizer, identity: tuple[str, str], conversations: Iterable[list[Message]]) -> Iterator[str]:
    for turns in conversations:
        try:
            yield tokenizer.render(turns, **json.loads(identity[1]))
        except TemplateRefusal:
            yield ""


@functools.lru_cache(64)
def _reasoning_key(tokenizer: Tokenizer, identity: tuple[str, str]) -> str | None:
    conversations = ([_QUESTION, turn("assistant", "a") | {key: PLACEHOLDER}] for key in REASONING_KEYS)
    texts = _probes(tokenizer, identity, conversations)
    return next((key for key, text in zip(REASONING_KEYS, texts, strict=True) if PLACEHOLDER in text), None)


@functools.lru_cache(64)
def _doubles_reasoning(tokenizer: Tokenizer, identity: tuple[str, str]) -> bool:
    """Whether the template writes an empty reasoning block even before a content that has a block."""
    [text] = _probes(tokenizer, identity, [[_QUESTION, turn("assistant", f"{THINK}\nb\n{END_THINK}\n\na")]])
    return text.count(END_THINK) > 1 and _reasoning_key(tokenizer, identity) is not None


@functools.lru_cache(64)
def _call_style(tokenizer: Tokenizer, identity: tuple[str, str]) -> CallStyle:
    call = {"type": "function", "id": "a" * 9, "function": {"name": _NAME, "arguments": {"key": PLACEHOLDER}}}
    result = turn("tool", "result") | {"name": _NAME, "tool_call_id": call["id"]}
    for style in (CallStyle(empty, strings) for empty in ("", None) for strings in (False, True)):
        message = _in_style(turn("assistant", "") | {"tool_calls": [call]}, style)
        alone, answered = _probes(tokenizer, identity, ([_QUESTION, message], [_QUESTION, message, result]))
        if PLACEHOLDER in alone:  # Python's own spelling of a dict would escape it.
            after_alone, after_answered = (_ATOM.findall(text.partition(PLACEHOLDER)[2]) for text in (alone, answered))
            pairs = zip(after_alone, after_answered or after_alone, strict=False)
            shared = next((place for place, (one, other) in enumerate(pairs) if one != other), len(after_alone))
            if tokenizer.turn_end_id(is_last=True) is None:  # The model stops on the token that opens the result.
                opener = tokenizer.first_special("".join(after_answered[shared:]))
                if opener is not None:
                    return style._replace(end=tokenizer.hf.convert_ids_to_tokens(opener))
            return style._replace(end=next((atom for atom in reversed(after_alone[:shared]) if atom.strip()), None))
    return CallStyle()


@functools.lru_cache(64)
def _outline(tokenizer: Tokenizer, identity: tuple[str, str]) -> tuple[tuple[str, ...], str]:
    """How a conversation may begin, and what stands between a question and its response, short of any reasoning."""
    exchange = [turn("user", PLACEHOLDER), turn("assistant", PLACEHOLDER)]
    plain, with_system = _probes(tokenizer, identity, (exchange, [turn("system", PLACEHOLDER), *exchange]))
    heads: set[str] = set()
    for text in (plain, with_system):
        start = text.partition(PLACEHOLDER)[0].removeprefix(tokenizer.hf.bos_token or "")
        atoms = _ATOM.findall(start.strip())
        if atoms:
            heads.add(atoms[0])
    seam = "".join(plain.split(PLACEHOLDER)[1:2])
    return tuple(heads), re.split(r"</?think>|<\|channel\|?>", seam)[0].strip()

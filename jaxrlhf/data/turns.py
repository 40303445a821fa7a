"""Reads the model's turns from their ids, and finds the template's own ids for what answers them.

A conversation is never rendered anew: templates strip earlier reasoning, and text does not give back the ids that were
sampled. What follows a turn is cut from the rendering of a stand-in conversation.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrlhf.data.call_formats import CALL_FORMATS, ResponseTemplate
from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import shared_length, turn
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import Template, opened_reasoning
from jaxrlhf.data.tokenizer import PLACEHOLDER, TemplateRefusal, any_of, break_up
from jaxrlhf.errors import UserError

UNREADABLE = "unreadable_call"  # Stands for the name of a call that cannot be parsed.
_QUESTION = turn("user", "Hello")
_CONTEXT_TOKENS = 32
_OTHER_TEMPLATE = "Use a model that was made for tools, or give the actor a `chat_template` that has them."


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""  # For the model: why the call cannot be read.


class Turn(NamedTuple):
    text: str  # Without special tokens.
    message: Message
    calls: tuple[Call, ...] = ()  # Those to answer, in their order. The message has the ones that can be read.

    @property
    def is_malformed(self) -> bool:
        return any(call.error for call in self.calls)

    @property
    def calls_tools(self) -> bool:
        return bool(self.calls)


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "content": content}


class Turns:
    """For one template, with its tools and variables. Raises `UserError` if that cannot carry an episode."""

    def __init__(
        self, template: Template, given: ResponseTemplate | None, *, has_observations: bool, runs_calls: bool = True
    ) -> None:
        """Unless it `runs_calls`, they are only a part of the message, for an environment to answer."""
        self._runs_calls = runs_calls
        self._template, self._tokenizer = template, template.tokenizer
        self._tools, hf = template.options.get("tools"), template.tokenizer.hf
        added = (token.content for token in hf.added_tokens_decoder.values())
        self._markup = any_of(token for token in added if token in str(hf.chat_template))
        try:
            template.require_tools()
            self._format = self._find_format(given)
            answers = [tool_result("probe", "Seen.")] if self._tools else []
            answers += [turn("user", "Seen.")] if has_observations else []
            for answer in answers:
                if "Seen." not in self._tokenizer.spell(self.following([answer], [], has_stopped=False)):
                    raise template.leaves_out(f"a {answer['role']} turn after the assistant's")
        except (BadRow, TemplateRefusal) as error:
            raise UserError(f"There can be no second turn, as {error}. {_OTHER_TEMPLATE}") from error

    @functools.cached_property
    def call_end_id(self) -> int | None:
        """The token that the model must stop on after a call."""
        end = self._template.call_style.end if self._tools else None
        return self._tokenizer.first_special(end) if end else None

    def read(self, before: Sequence[int], ids: Sequence[int], *, is_cut: bool = False) -> Turn:
        """The message in the sampled `ids`, which have no stop token. One that was cut off has no calls."""
        prefix = self._tokenizer.spell(before[-_CONTEXT_TOKENS:])
        text = opened_reasoning(prefix) + self._tokenizer.decode(ids)
        if is_cut or not self._format:
            return Turn(text, turn("assistant", text))
        message = self._parse(self._format, prefix, self._tokenizer.spell(ids))
        if not message:
            broken = Call(UNREADABLE, {}, "The tool call is not in the required format.")
            return Turn(text, turn("assistant", text), (broken,) if self._tools else ())
        calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))
        return Turn(text, message, calls if self._runs_calls else ())

    def bounded(self, text: str, tokens: int) -> tuple[str, bool]:
        """A result of at most so many tokens and a short remark, and whether it was cut."""
        spans = self._tokenizer.encode_with_spans(self._as_text(text))[1] if len(text.encode()) > tokens else ()
        if len(spans) <= tokens:
            return text, False
        kept = len(self._tokenizer.unescape(self._as_text(text)[: spans[tokens][0]]))
        return f"{text[:kept]}\n[The rest is cut off.]", True

    def following(self, answers: Sequence[Message], sampled: Sequence[int], *, has_stopped: bool) -> list[int]:
        """The ids from the end of the `sampled` ones to the start of the model's next turn.

        `has_stopped` says that the last of those is a stop token, as against the end of a stop string.
        """
        tokenizer, results = self._tokenizer, [answer for answer in answers if answer["role"] == "tool"]
        calls = [tool_call(result.get("name", UNREADABLE), {}) for result in results]
        stand_in = turn("assistant", PLACEHOLDER)
        if calls:
            calls[-1]["function"]["arguments"] = {"key": PLACEHOLDER}
            stand_in = turn("assistant", "") | {"tool_calls": _numbered(calls, "id")}
        numbered = iter(_numbered(results, "tool_call_id"))
        answers = [next(numbered) if answer["role"] == "tool" else answer for answer in answers]
        shown = [answer | {"content": self._as_text(answer["content"])} for answer in answers]
        tail = self._template.render([_QUESTION, stand_in, *shown], for_reply=True).partition(PLACEHOLDER)[2]

        end = self._template.call_style.end if calls else self._end_of_turn(tail)
        start = tail.find(end) if end else -1
        if start >= 0 and (end_id := tokenizer.first_special(end or "")) is not None:
            # Some models stop on the token that opens the next turn. Another stop token cannot stand in for that.
            ends_turn = tokenizer.turn_end_id(is_last=True) is not None
            if has_stopped and (sampled[-1] == end_id or (ends_turn and tokenizer.is_special(sampled[-1]))):
                return tokenizer.encode(tail[start:])[1:]
            return tokenizer.encode(tail[start:])
        anchor = tokenizer.hf.eos_token or ""  # Or SentencePiece would begin with a space.
        return tokenizer.encode(anchor + (tail[start + len(end or "") :] if calls else tail))[bool(anchor) :]

    def as_sampled(self, message: Message) -> list[int]:
        """The ids that a model would sample for this turn, its stop token included."""
        text, end = self._written(message)[1], self._stop_id(message)
        return self._tokenizer.encode(text) + ([] if end is None else [end])

    def _stop_id(self, message: Message) -> int | None:
        return self.call_end_id if "tool_calls" in message else self._tokenizer.turn_end_id(is_last=True)

    def _written(self, message: Message) -> tuple[str, str]:
        """The template's text before a turn, and the turn's own, without its stop token."""
        message = message | ({"tool_calls": _numbered(message["tool_calls"], "id")} if "tool_calls" in message else {})
        opened, whole = self._template.render([_QUESTION], for_reply=True), self._template.render([_QUESTION, message])
        shared = whole[: shared_length(opened, whole)]
        shared = shared if shared == opened else re.sub(r"<[^<>\s]*\Z", "", shared)
        text, end_id = whole[len(shared) :], self._stop_id(message)
        end = "" if end_id is None else self._tokenizer.hf.convert_ids_to_tokens(end_id)
        return shared, text.rpartition(end)[0] if end and end in text else text

    def _find_format(self, given: ResponseTemplate | None) -> ResponseTemplate | None:
        """The first that reads back a call as the template writes it. Without tools, it only finds the reasoning."""
        call = tool_call("probe", {"word": "two words", "other": "one"})
        own = given or getattr(self._tokenizer.hf, "response_template", None)
        try:
            before, text = self._written(turn("assistant", "") | {"tool_calls": [call]})
        except TemplateRefusal:
            before = text = ""
        for candidate in [given] if given else filter(None, [own, *CALL_FORMATS.values()]):
            message = self._parse(candidate, before, text) or {}
            if message.get("tool_calls") == [call] and not message["content"]:
                fields = {name: f for name, f in candidate["fields"].items() if self._tools or name != "tool_calls"}
                return candidate | {"fields": fields}
        if self._tools or given:
            tried = "Rollout.response_template" if given else f"any known format ({', '.join(CALL_FORMATS)})"
            raise UserError(
                f"The chat template of {self._tokenizer.name} writes a tool call as {text!r:.300}, which cannot be "
                f"read by {tried}. Describe it in Rollout.response_template. {_OTHER_TEMPLATE}"
            )
        return None

    def _parse(self, form: ResponseTemplate, prefix: str, text: str) -> Message | None:
        prefix = opened_reasoning(prefix) if form.get("start_anchor_pattern") == r"\A" else prefix
        try:
            found = self._tokenizer.hf.parse_response(text, form, prefix=prefix, tools=self._tools)
            calls = [tool_call(*_name_and_arguments(call)) for call in _listed(found.pop("tool_calls", []))]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        return (
            found
            | turn("assistant", str(found.get("content") or "").strip())
            | ({"tool_calls": calls} if calls else {})
        )

    def _end_of_turn(self, tail: str) -> str | None:
        """A special token that comes before any word."""
        end_id = self._tokenizer.first_special(tail)
        end = None if end_id is None else self._tokenizer.hf.convert_ids_to_tokens(end_id)
        return end if end and tail.lstrip().startswith(end) else None

    def _as_text(self, text: str) -> str:
        """Also such tokens as `</tool_response>`, which the tokenizer does not call special."""
        return break_up(self._markup, self._tokenizer.escape(text))


def _numbered(items: Sequence[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Mistral's templates insist on ids of nine characters."""
    return [item | {key: f"call{number:05}"} for number, item in enumerate(items)]


def _listed(calls: Any) -> list[Any]:
    """One transform may have taken a whole list of calls."""
    if isinstance(calls, dict):
        function = calls.get("function", calls)
        return [{"function": each} for each in function] if isinstance(function, list) else [calls]
    return calls


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments", function.get("parameters")) or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return name, arguments

"""Reads the model's turns from their ids, and finds the template's own ids for what answers them.

A conversation is never rendered anew: templates strip earlier reasoning, and text does not give back the ids that were
sampled. What follows a turn is cut from the rendering of a stand-in conversation.
"""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrlhf.data.call_formats import CALL_FORMATS
from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import shared_length, turn
from jaxrlhf.data.reasoning import turn_text
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import END_THINK, Template, opened_reasoning
from jaxrlhf.data.tokenizer import PLACEHOLDER, TemplateRefusal, any_of, break_up
from jaxrlhf.data.turn_reader import UNREADABLE, Call, ResponseTemplate, TurnReader
from jaxrlhf.errors import UserError

_QUESTION = turn("user", "Hello")
_PROBE = Call("probe", {"word": "two words", "other": "one"})
PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE.name, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_OTHER_TEMPLATE = "Use a model that was made for tools, or give the actor a `chat_template` that has them."


class Turn(NamedTuple):
    text: str  # Without special tokens.
    message: Message
    calls: tuple[Call, ...] = ()  # Those to answer, in their order. The message has the ones that can be read.

    @property
    def calls_tools(self) -> bool:
        return bool(self.calls)


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "content": content}


class Turns:
    """Reads and joins turns for one template. Raises `UserError` if the template cannot carry an episode."""

    def __init__(
        self, template: Template, given: ResponseTemplate | None, *, has_observations: bool, runs_calls: bool = True
    ) -> None:
        """Without `runs_calls`, calls are only a part of the message, for an environment to answer."""
        self._runs_calls = runs_calls
        self._template = template
        self._tokenizer = template.tokenizer
        self._tools = template.options.get("tools")
        hf = template.tokenizer.hf
        added = (token.content for token in hf.added_tokens_decoder.values())
        self._markup = any_of(token for token in added if token in str(hf.chat_template))
        try:
            template.require_tools()
            self._reader = self._find_reader(given)
            answers = []
            if self._tools:
                answers.append(tool_result("probe", "Seen."))
            if has_observations:
                answers.append(turn("user", "Seen."))
            for answer in answers:
                if "Seen." not in self._tokenizer.spell(self.following([answer], [], has_stopped=False)):
                    raise template.leaves_out(f"a {answer['role']} turn after the assistant's")
        except (BadRow, TemplateRefusal) as error:
            raise UserError(f"There can be no second turn, as {error}. {_OTHER_TEMPLATE}") from error

    @functools.cached_property
    def call_end_id(self) -> int | None:
        """The token that the model must stop on after a call."""
        return self._tokenizer.first_special(self._call_end) if self._tools and self._call_end else None

    @functools.cached_property
    def _call_end(self) -> str | None:
        """The text that ends a call when a result follows. Olmo 3 has another at the end of a conversation."""
        end = self._template.call_style.end
        turn_end_id = self._tokenizer.turn_end_id(is_last=False)
        if end is None or turn_end_id is None:
            return end
        turn_end = self._tokenizer.hf.convert_ids_to_tokens(turn_end_id)
        after_call = self._tail([tool_result(_PROBE.name, "Seen.")]).partition(end)[2]
        return turn_end if after_call.startswith(turn_end) else end

    def read(self, before: Sequence[int], ids: Sequence[int], *, is_cut: bool = False) -> Turn:
        """The message in the sampled `ids`, which have no stop token. One that was cut off has no calls."""
        text = turn_text(self._tokenizer, before, ids)
        if not self._reader:
            return Turn(text, turn("assistant", text))
        message, calls = self._reader.read(before, ids, with_calls=not is_cut)
        sound = [tool_call(call.name, call.arguments) for call in calls if not call.error]
        if sound:
            message["tool_calls"] = sound
        return Turn(text, message, tuple(calls) if self._runs_calls else ())

    def bounded(self, text: str, tokens: int) -> tuple[str, bool]:
        """A result cut to this many tokens, with a short remark if it was longer, and whether it was cut."""
        if len(text.encode()) <= tokens:
            return text, False
        escaped = self._as_text(text)
        _, spans = self._tokenizer.encode_with_spans(escaped)
        if len(spans) <= tokens:
            return text, False
        kept = len(self._tokenizer.unescape(escaped[: spans[tokens][0]]))
        return f"{text[:kept]}\n[The rest is cut off.]", True

    def opening(self, messages: Sequence[Message]) -> list[int]:
        """The ids before the model's first turn, after a conversation that someone else has written."""
        return self._tokenizer.encode(self._template.render_whole(list(map(self._shown, messages)), for_reply=True))

    def following(self, answers: Sequence[Message], sampled: Sequence[int], *, has_stopped: bool) -> list[int]:
        """The ids from the end of the `sampled` ones to the start of the model's next turn.

        `has_stopped` says that the last of those is a stop token, as against the end of a stop string.
        """
        tokenizer = self._tokenizer
        tail = self._tail(answers)
        has_calls = bool(_first_results(answers))
        end = self._call_end if has_calls else self._end_of_turn(tail)
        start = tail.find(end) if end else -1
        end_id = tokenizer.first_special(end or "") if start >= 0 else None
        if end_id is not None:
            # Some models stop on the token that opens the next turn. Another stop token cannot stand in for that.
            ends_turn = tokenizer.turn_end_id(is_last=True) is not None
            if has_stopped and (sampled[-1] == end_id or (ends_turn and tokenizer.is_special(sampled[-1]))):
                return tokenizer.encode(tail[start:])[1:]
            return tokenizer.encode(tail[start:])
        if has_calls:
            tail = tail[start + len(end or "") :]
        anchor = tokenizer.hf.eos_token
        if not anchor:
            return tokenizer.encode(tail)
        return tokenizer.encode(anchor + tail)[1:]  # Without the anchor, SentencePiece would begin with a space.

    def _tail(self, answers: Sequence[Message]) -> str:
        """What the template writes after the last words of a turn that has these answers."""
        results = _first_results(answers)
        calls = [tool_call(result.get("name", UNREADABLE), {}) for result in results]
        stand_in = turn("assistant", PLACEHOLDER)
        if calls:
            calls[-1]["function"]["arguments"] = {"key": PLACEHOLDER}
            stand_in = turn("assistant", "") | {"tool_calls": _numbered(calls, "id")}
        shown = map(self._shown, [*_numbered(results, "tool_call_id"), *answers[len(results) :]])
        return self._template.render([_QUESTION, stand_in, *shown], for_reply=True).partition(PLACEHOLDER)[2]

    def as_sampled(self, message: Message) -> list[int]:
        """The ids that a model would sample for this turn, its stop token included."""
        _, text = self._written(message)
        stop_id = self._stop_id(message)
        ids = self._tokenizer.encode(text)
        return ids if stop_id is None else [*ids, stop_id]

    def _stop_id(self, message: Message) -> int | None:
        return self.call_end_id if "tool_calls" in message else self._tokenizer.turn_end_id(is_last=True)

    def _written(self, message: Message) -> tuple[str, str]:
        """The template's text before a turn, and the turn's own, without its stop token."""
        if "tool_calls" in message:
            message = message | {"tool_calls": _numbered(message["tool_calls"], "id")}
        opened = self._template.render([_QUESTION], for_reply=True)
        whole = self._template.render([_QUESTION, message])
        shared = whole[: shared_length(opened, whole)]
        if shared != opened:
            shared = re.sub(r"<[^<>\s]*\Z", "", shared)  # Half a tag belongs to the turn.
        text = whole[len(shared) :]
        for end_id in (self._stop_id(message), self._tokenizer.turn_end_id(is_last=True)):
            if end_id is None:
                continue
            end = self._tokenizer.hf.convert_ids_to_tokens(end_id)
            if end in text:
                return shared, text.rpartition(end)[0]
        return shared, text

    def _find_reader(self, given: ResponseTemplate | None) -> TurnReader | None:
        """A reader for the first format that reads back a call as the template writes it."""
        tokenizer = self._tokenizer
        call = tool_call(_PROBE.name, _PROBE.arguments)
        try:
            before, text = self._written(turn("assistant", "") | {"tool_calls": [call]})
        except TemplateRefusal:
            before = text = ""
        if not opened_reasoning(before):
            text = text.removeprefix(END_THINK)  # GLM-4.7 writes only this half of an empty block.
        before_ids = tokenizer.encode(before)
        ids = tokenizer.encode(text)
        own = getattr(tokenizer.hf, "response_template", None)
        forms: list[Any] = [given] if given else [*CALL_FORMATS.values(), own]
        for form in filter(None, forms):
            message, calls = TurnReader(tokenizer, form, [PROBE_TOOL]).read(before_ids, ids, with_calls=True)
            if calls == [_PROBE] and not message["content"]:
                return TurnReader(tokenizer, form, self._tools or [])
        if self._tools or given:
            tried = "Rollout.response_template" if given else f"any known format ({', '.join(CALL_FORMATS)})"
            raise UserError(
                f"The chat template of {tokenizer.name} writes a tool call as {text!r:.300}, which cannot be "
                f"read by {tried}. Describe it in Rollout.response_template. {_OTHER_TEMPLATE}"
            )
        return None

    def _end_of_turn(self, tail: str) -> str | None:
        """The special token that the tail begins with, if any."""
        end_id = self._tokenizer.first_special(tail)
        end = None if end_id is None else self._tokenizer.hf.convert_ids_to_tokens(end_id)
        return end if end and tail.lstrip().startswith(end) else None

    def _shown(self, message: Message) -> Message:
        """The message with its control tokens kept as text. An assistant's own tags, such as `<think>`, stay."""
        if message["role"] == "assistant":
            return json.loads(self._tokenizer.escape(json.dumps(message, ensure_ascii=False)))
        return message | {"content": self._as_text(message["content"])}

    def _as_text(self, text: str) -> str:
        """Escapes special tokens, and the template's other added tokens, such as `</tool_response>`."""
        return break_up(self._markup, self._tokenizer.escape(text))


def _first_results(answers: Sequence[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda answer: answer["role"] == "tool", answers))


def _numbered(items: Sequence[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """The items with an id under `key`. Mistral's templates insist on ids of nine characters."""
    return [item | {key: f"call{number:05}"} for number, item in enumerate(items)]

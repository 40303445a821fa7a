"""Finds each response in a rendered conversation, from the generation prompt to its terminator."""

import re

import numpy as np

from jaxrlhf.data.examples import Message
from jaxrlhf.data.markers import Places, locate
from jaxrlhf.data.messages import shared_length
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import END_THINK, THINK, Template, reasoning_of, split_reasoning
from jaxrlhf.data.tokenizer import Span, TemplateRefusal

_EMPTY_REASONING = re.compile(rf"\s*({THINK}\s*)?({END_THINK}\s*)?")


class Rendered:
    """A conversation's text, and the characters of it that the model writes."""

    def __init__(self, template: Template, turns: list[Message]) -> None:
        self._template, self._turns, self.text = template, turns, template.render(turns)
        self.places = locate(template, turns, self.text)
        template.require_tools()
        self._require_pieces()
        # The generation prompt may depend on the conversation. It is rendered once for each role before a response.
        self._replies = [index for index, message in enumerate(turns) if message["role"] == "assistant"]
        latest = {turns[index - 1]["role"]: index for index in self._replies if index}
        self._openings = {role: self._opening_before(index) for role, index in latest.items()}
        self._headers: dict[int, int] = {}  # Where each response's opening begins, if the text has it.
        tokenizer = template.tokenizer
        ends = (tokenizer.turn_end_id(is_last=is_last) for is_last in (True, False))
        self._terminators = [tokenizer.hf.convert_ids_to_tokens(id_) for id_ in ends if id_ is not None]

    def _require_pieces(self) -> None:
        for message, places in zip(self._turns, self.places, strict=True):
            if any(piece.startswith("call") for piece in places.missing):
                raise self._template.leaves_out("a tool call")
            if places.missing & {"start", "end"}:
                what = f"a {message['role']} turn's content"
                if message["role"] == "assistant":
                    what = (
                        "the text beside a tool call" if "tool_calls" in message else "a response, so it has no target"
                    )
                raise self._template.leaves_out(what)

    def _opening_before(self, index: int) -> list[str]:
        try:
            return self._template.opening(self._turns[:index])
        except TemplateRefusal:
            return []

    def spans(self) -> dict[int, Span]:
        firsts = [min(places.found.values(), default=len(self.text)) for places in self.places]
        limits = np.minimum.accumulate([*firsts[1:], len(self.text)][::-1])[::-1].tolist()
        spans: dict[int, Span] = {}
        cursor = 0
        for index, (places, limit) in enumerate(zip(self.places, limits, strict=True)):
            if self._turns[index]["role"] == "assistant":
                if max(places.found.values(), default=0) > limit:
                    raise BadRow(f"the chat template of {self._template.tokenizer.name} writes one turn inside another")
                start = self._start(index, places, cursor, min(firsts[index], limit))
                spans[index] = start, (cursor := self._end(index, places, start, limit))
            elif cursor <= places.found.get("end", -1) <= limit:  # A system turn may have moved to a later place.
                cursor = places.found["end"]
        return spans

    def _start(self, index: int, places: Places, after: int, first: int) -> int:
        """The model writes all that follows the generation prompt, such as an empty reasoning block."""
        message, text = self._turns[index], self.text
        atoms = self._openings[self._turns[index - 1]["role"]] if index else []
        opens_with_text = first in (places.found.get("start"), places.found.get("reasoning"))
        for count in range(len(atoms), 0, -1):
            opening = "".join(atoms[:count])
            if (opening.strip() or count == len(atoms)) and (header := text.find(opening, after, first)) >= 0:
                self._headers[index], start = header, header + len(opening)
                is_exact = count == len(atoms) and (opening.strip() or not text[start:first].strip())
                if is_exact or not opens_with_text:
                    return start
                break
        if not places.found:
            return after
        if not opens_with_text:
            raise BadRow(f"the chat template of {self._template.tokenizer.name} marks no start of a tool call")
        return first - _shared_ending(text[after:first], message["content"].removesuffix(message["content"].lstrip()))

    def _end(self, index: int, places: Places, start: int, limit: int) -> int:
        message, last_piece = self._turns[index], max([start, *places.found.values()])
        call_end = self._template.call_style.end if "tool_calls" in message else None
        choices = [[call_end] if call_end else [], self._terminators]
        if call_end and self._template.tokenizer.first_special(call_end) is None:  # A sampler cannot stop on text.
            choices.reverse()
        for endings in filter(None, choices):
            if found := re.compile("|".join(map(re.escape, endings))).search(self.text, last_piece, limit):
                return found.end()
        if "tool_calls" not in message:
            return last_piece + shared_length(
                self.text[last_piece:limit], message["content"][len(message["content"].rstrip()) :]
            )
        if index < len(self._turns) - 1:
            raise BadRow(f"the chat template of {self._template.tokenizer.name} marks no end of a tool call")
        return len(self.text.rstrip())

    def restore_reasoning(self, span: Span) -> Span:
        """Writes the last turn as a model would after the generation prompt, for a template that strips even that."""
        index, message = len(self._turns) - 1, self._turns[-1]
        opening = "".join(self._openings.get(self._turns[index - 1]["role"], []))
        if END_THINK in opening:
            raise self._template.leaves_out("the reasoning, as thinking is off: see chat_template_kwargs")
        reasoning, answer = split_reasoning(message["content"])
        gap = answer.removesuffix(answer.lstrip())
        if own := reasoning_of(message):
            reasoning, gap = f"\n{own.strip()}\n{END_THINK}", "\n\n"
        reasoning = reasoning.lstrip(" \n").removeprefix(THINK) if THINK in reasoning else reasoning
        reasoning = reasoning.lstrip() if opening.rstrip().endswith(THINK) else THINK + reasoning
        head = self.text[: self._headers[index]] + opening if index in self._headers else self.text[: span[0]]
        scaffold = _EMPTY_REASONING.match(self.text, span[0])
        assert scaffold
        written = reasoning + gap + self.text[scaffold.end() : span[1]]
        self.text = head + written + self.text[span[1] :]
        return len(head), len(head) + len(written)

    def terminate(self, span: Span) -> Span:
        """Without a terminator, the model would never learn to stop."""
        tokenizer, (start, end) = self._template.tokenizer, span
        if tokenizer.turn_end_id(is_last=True) is not None:
            return span
        ending = self._template.call_style.end if "tool_calls" in self._turns[-1] else None
        ending = ending if ending and tokenizer.first_special(ending) is not None else tokenizer.hf.eos_token or ""
        self.text = self.text[:end].removesuffix(ending) + ending
        return start, len(self.text)

    def after_prefill(self, index: int, span: Span, prefill: str) -> Span:
        if not (given := prefill.strip()):
            return span
        if (place := self.text.find(given, self._headers.get(index, span[0]), span[1])) < 0:
            raise self._template.leaves_out("a part of the prompt's final assistant turn")
        end = place + len(given)
        return max(span[0], end + shared_length(self.text[end : span[1]], prefill[len(prefill.rstrip()) :])), span[1]


def _shared_ending(first: str, second: str) -> int:
    return shared_length(first[::-1], second[::-1])

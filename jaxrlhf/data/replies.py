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
        self._template = template
        self._turns = turns
        self.text = template.render(turns)
        self.places = locate(template, turns, self.text)
        template.require_tools()
        self._require_pieces()
        # The generation prompt may depend on the conversation. It is rendered once for each role before a response.
        replies = [index for index, message in enumerate(turns) if message["role"] == "assistant"]
        latest = {turns[index - 1]["role"]: index for index in replies if index}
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
                if message["role"] != "assistant":
                    raise self._template.leaves_out(f"a {message['role']} turn's content")
                if "tool_calls" in message:
                    raise self._template.leaves_out("the text beside a tool call")
                raise self._template.leaves_out("a response, so it has no target")

    def _opening_before(self, index: int) -> list[str]:
        try:
            return self._template.opening(self._turns[:index])
        except TemplateRefusal:
            return []

    def spans(self) -> dict[int, Span]:
        """The characters that the model writes in each assistant turn, by the turn's index."""
        firsts = [min(places.found.values(), default=len(self.text)) for places in self.places]
        # A turn ends before the first piece of any later turn.
        limits = np.minimum.accumulate([*firsts[1:], len(self.text)][::-1])[::-1].tolist()
        spans: dict[int, Span] = {}
        cursor = 0
        for index, (places, limit) in enumerate(zip(self.places, limits, strict=True)):
            if self._turns[index]["role"] == "assistant":
                if max(places.found.values(), default=0) > limit:
                    raise BadRow(f"the chat template of {self._template.tokenizer.name} writes one turn inside another")
                start = self._start(index, places, cursor, min(firsts[index], limit))
                cursor = self._end(index, places, start, limit)
                spans[index] = start, cursor
            elif cursor <= places.found.get("end", -1) <= limit:  # A system turn may have moved to a later place.
                cursor = places.found["end"]
        return spans

    def _start(self, index: int, places: Places, after: int, first: int) -> int:
        """Where a response starts. That is right after the generation prompt, so an empty reasoning block is in it."""
        message = self._turns[index]
        text = self.text
        atoms = self._openings[self._turns[index - 1]["role"]] if index else []
        opens_with_text = first in (places.found.get("start"), places.found.get("reasoning"))
        for count in range(len(atoms), 0, -1):
            opening = "".join(atoms[:count])
            is_whole = count == len(atoms)
            if not (is_whole or opening.strip()):
                continue
            header = text.find(opening, after, first)
            if header < 0:
                continue
            self._headers[index] = header
            start = header + len(opening)
            is_exact = is_whole and (opening.strip() or not text[start:first].strip())
            if is_exact or not opens_with_text:
                return start
            break
        if not places.found:
            return after
        if not opens_with_text:
            raise BadRow(f"the chat template of {self._template.tokenizer.name} marks no start of a tool call")
        return first - _shared_ending(text[after:first], _leading_space(message["content"]))

    def _end(self, index: int, places: Places, start: int, limit: int) -> int:
        """Where a response ends. That is after its terminator, if it has one."""
        message = self._turns[index]
        last_piece = max([start, *places.found.values()])
        call_end = self._template.call_style.end if "tool_calls" in message else None
        choices = [[call_end] if call_end else [], self._terminators]
        if call_end and self._template.tokenizer.first_special(call_end) is None:  # A sampler cannot stop on text.
            choices.reverse()
        for endings in filter(None, choices):
            found = re.compile("|".join(map(re.escape, endings))).search(self.text, last_piece, limit)
            if found:
                return found.end()
        if "tool_calls" not in message:
            return last_piece + shared_length(self.text[last_piece:limit], _trailing_space(message["content"]))
        if index < len(self._turns) - 1:
            raise BadRow(f"the chat template of {self._template.tokenizer.name} marks no end of a tool call")
        return len(self.text.rstrip())

    def restore_reasoning(self, span: Span) -> Span:
        """Writes the last turn as a model would after the generation prompt, for a template that strips even that."""
        index = len(self._turns) - 1
        message = self._turns[index]
        opening = "".join(self._openings.get(self._turns[index - 1]["role"], []))
        if END_THINK in opening:
            raise self._template.leaves_out("the reasoning, as thinking is off: see chat_template_kwargs")
        reasoning, answer = split_reasoning(message["content"])
        gap = _leading_space(answer)
        own = reasoning_of(message)
        if own:
            reasoning = f"\n{own.strip()}\n{END_THINK}"
            gap = "\n\n"
        if THINK in reasoning:
            reasoning = reasoning.lstrip(" \n").removeprefix(THINK)
        reasoning = reasoning.lstrip() if opening.rstrip().endswith(THINK) else THINK + reasoning
        head = self.text[: self._headers[index]] + opening if index in self._headers else self.text[: span[0]]
        scaffold = _EMPTY_REASONING.match(self.text, span[0])
        assert scaffold
        written = reasoning + gap + self.text[scaffold.end() : span[1]]
        self.text = head + written + self.text[span[1] :]
        return len(head), len(head) + len(written)

    def terminate(self, span: Span) -> Span:
        """Adds a terminator to the last turn if the template writes none, or the model would never learn to stop."""
        tokenizer = self._template.tokenizer
        start, end = span
        if tokenizer.turn_end_id(is_last=True) is not None:
            return span
        ending = self._template.call_style.end if "tool_calls" in self._turns[-1] else None
        if not ending or tokenizer.first_special(ending) is None:
            ending = tokenizer.hf.eos_token or ""
        self.text = self.text[:end].removesuffix(ending) + ending
        return start, len(self.text)

    def after_prefill(self, index: int, span: Span, prefill: str) -> Span:
        """The span without the beginning that the prompt has given."""
        given = prefill.strip()
        if not given:
            return span
        start, end = span
        place = self.text.find(given, self._headers.get(index, start), end)
        if place < 0:
            raise self._template.leaves_out("a part of the prompt's final assistant turn")
        prefill_end = place + len(given)
        prefill_end += shared_length(self.text[prefill_end:end], _trailing_space(prefill))
        return max(start, prefill_end), end


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _shared_ending(first: str, second: str) -> int:
    return shared_length(first[::-1], second[::-1])

"""Parts a sampled turn into its reasoning, its content and its calls."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrlhf.data.arguments import Parameters
from jaxrlhf.data.call_formats import CALL_KEYS, CallFormat, Written, pieces_of
from jaxrlhf.data.call_values import JSON
from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn
from jaxrlhf.data.reasoning import CONTEXT_TOKENS, turn_text, with_think_tags
from jaxrlhf.data.template import opened_reasoning
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.data.tool_calls import require_sound

ResponseTemplate = dict[str, Any]  # In Transformers' form.

UNREADABLE = "unreadable_call"  # Stands for the name of a call that cannot be parsed.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""  # For the model: why the call cannot be read.


_BROKEN = Call(UNREADABLE, {}, "The tool call is not in the required format.")


class TurnReader:
    """Reads turns that have their calls in one format. Without tools, it looks for no calls."""

    def __init__(self, tokenizer: Tokenizer, form: CallFormat | ResponseTemplate, tools: list[dict[str, Any]]) -> None:
        self._tokenizer = tokenizer
        self._form = form
        self._tools = tools
        self._parameters = {tool["function"]["name"]: Parameters(tool) for tool in tools}

    def read(self, before: Sequence[int], ids: Sequence[int], *, with_calls: bool) -> tuple[Message, list[Call]]:
        """The message without `tool_calls`, and the calls. The text of one that is broken stays in the content."""
        with_calls = with_calls and bool(self._tools)
        if isinstance(self._form, CallFormat):
            return self._by_format(with_think_tags(self._tokenizer, before, ids), self._form if with_calls else None)
        try:
            return self._by_template(self._form, before, ids, with_calls)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            calls = [_BROKEN] if with_calls else []
            return turn("assistant", turn_text(self._tokenizer, before, ids)), calls

    def _by_format(self, text: str, form: CallFormat | None) -> tuple[Message, list[Call]]:
        texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        calls: list[Call] = []
        for piece in pieces_of(text, form, self._parameters):
            own = [self._call(written) for written in piece.calls]
            calls += own
            if piece.field in texts:
                texts[piece.field].append(piece.text)
            elif _BROKEN in own:
                texts["content"].append(piece.text)
        message = turn("assistant", self._joined(texts["content"]))
        reasoning = self._joined(texts["reasoning_content"])
        if reasoning:
            message["reasoning_content"] = reasoning
        return message, calls

    def _joined(self, pieces: list[str]) -> str:
        return "\n".join(filter(None, (self._tokenizer.without_special(piece).strip() for piece in pieces)))

    def _by_template(
        self, form: ResponseTemplate, before: Sequence[int], ids: Sequence[int], with_calls: bool
    ) -> tuple[Message, list[Call]]:
        tokenizer = self._tokenizer
        prefix = tokenizer.spell(before[-CONTEXT_TOKENS:])
        if form.get("start_anchor_pattern") == r"\A":
            prefix = opened_reasoning(prefix)
        fields = {name: field for name, field in form["fields"].items() if with_calls or name != "tool_calls"}
        text = tokenizer.spell_exactly(ids)
        found = tokenizer.hf.parse_response(text, form | {"fields": fields}, prefix=prefix, tools=self._tools or None)
        calls = [self._call(function) for function in _functions(found.pop("tool_calls", []))]
        texts = {name: tokenizer.without_special(value) for name, value in found.items() if isinstance(value, str)}
        content = turn_text(tokenizer, before, ids) if _BROKEN in calls else texts.get("content", "").strip()
        return found | texts | turn("assistant", content), calls

    def _call(self, written: Written) -> Call:
        try:
            name, arguments = _name_and_arguments(self._unescaped(written))
            if name in self._parameters:
                values_are_text = isinstance(self._form, CallFormat) and self._form.values_are_text
                arguments = self._parameters[name].typed(arguments, values_are_text=values_are_text)
            require_sound([name, arguments])
        except (ValueError, RecursionError):
            return _BROKEN
        return Call(name, arguments)

    def _unescaped(self, written: Written) -> Written:
        """The call without escapes. It may hold no special token, except for the call's own tags within a string."""
        text = json.dumps(written, ensure_ascii=False)
        untagged = text
        if isinstance(self._form, CallFormat):
            untagged = re.sub(f"{self._form.opener}|{self._form.closer}", "", text)
        if self._tokenizer.without_special(untagged) != self._tokenizer.unescape(untagged):
            raise ValueError("It holds a special token.")
        return json.loads(self._tokenizer.unescape(text))


def _name_and_arguments(written: Written) -> tuple[str, dict[str, Any]]:
    if not (isinstance(written, dict) and isinstance(written.get("name"), str) and written.keys() <= CALL_KEYS):
        raise ValueError("It has no name, or more than a name and arguments.")
    if written.get("type", "function") != "function" or {"arguments", "parameters"} <= written.keys():
        raise ValueError("Part of it cannot be read.")
    arguments = written.get("arguments", written.get("parameters"))
    if arguments in (None, ""):
        arguments = {}
    if isinstance(arguments, str):  # As OpenAI's interface has them.
        arguments = JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("Its arguments have no names.")
    return written["name"], arguments


def _functions(calls: Any) -> list[Written]:
    """The function of each parsed call. A response template may give a whole list of calls as one."""
    if isinstance(calls, dict):
        function = calls.get("function", calls)
        return function if isinstance(function, list) else [function]
    return [call.get("function", call) for call in calls]

"""What a reward model reads. Training and scoring both go by this, so they cannot differ."""

import contextlib
import itertools

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn, with_calls_as_text
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import TemplateRefusal


def encode_judged(template: Template, item: str | list[Message], *, checked: bool = False) -> list[int]:
    """The ids that Transformers gives for a text or a conversation. If `checked`, no turn may be left out."""
    tokenizer = template.tokenizer
    if isinstance(item, str):
        return tokenizer.encode_whole(item)
    if checked and tokenizer.has_template:
        return tokenizer.encode(template.render_whole(item))
    item = readable_by(template, item)
    if tokenizer.has_template:
        return tokenizer.encode(template.render(item))
    return tokenizer.encode_whole(tokenizer.escape(joined(item)))


def readable_by(template: Template, turns: list[Message]) -> list[Message]:
    """Tool calls and their results become plain turns, unless the template shows them as they are."""
    if not any(message.get("tool_calls") or message["role"] == "tool" for message in turns):
        return turns
    if template.tokenizer.has_template:
        variables = {name: value for name, value in template.options.items() if name != "tools"}
        with contextlib.suppress(BadRow, TemplateRefusal):
            Template(template.tokenizer, variables).render_whole(turns)
            return turns
    return as_plain_turns(turns)


def as_plain_turns(turns: list[Message]) -> list[Message]:
    """Calls are text, and the user gives their results in one turn, as many templates need roles to alternate."""
    plain = []
    for role, run in itertools.groupby(turns, lambda message: "user" if message["role"] == "tool" else message["role"]):
        plain.append(turn(role, "\n\n".join(map(with_calls_as_text, run))))
    return plain


def joined(turns: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in turns)

"""What a reward model reads. Training and scoring both go by this, so they cannot differ."""

import contextlib
import itertools
from collections.abc import Collection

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
    """The conversation in the nearest form that the template shows whole. Many know no tools, and some no system."""
    if not template.tokenizer.has_template:
        return as_plain_turns(turns)
    variables = {name: value for name, value in template.options.items() if name != "tools"}
    for form in (turns, as_plain_turns(turns), as_plain_turns(turns, told_by_user=("tool", "system"))):
        with contextlib.suppress(BadRow, TemplateRefusal):
            Template(template.tokenizer, variables).render_whole(form)
            return form
    return turns


def as_plain_turns(turns: list[Message], told_by_user: Collection[str] = ("tool",)) -> list[Message]:
    """Calls become text, and turns of one role are joined, as many templates need roles to alternate."""
    runs = itertools.groupby(turns, lambda message: "user" if message["role"] in told_by_user else message["role"])
    return [turn(role, "\n\n".join(map(with_calls_as_text, run))) for role, run in runs]


def joined(turns: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in turns)

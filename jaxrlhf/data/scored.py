"""What a reward model reads. Training and scoring both go by this, so they cannot differ."""

from jaxrlhf.data.examples import Message
from jaxrlhf.data.template import Template


def encode_judged(template: Template, item: str | list[Message], *, checked: bool = False) -> list[int]:
    """The ids that Transformers gives for a text or a conversation. If `checked`, no turn may be left out."""
    tokenizer = template.tokenizer
    if isinstance(item, str):
        return tokenizer.encode_whole(item)
    if tokenizer.has_template:
        return tokenizer.encode(template.render_whole(item) if checked else template.render(item))
    return tokenizer.encode_whole(tokenizer.escape(joined(item)))


def joined(turns: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in turns)

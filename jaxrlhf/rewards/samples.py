"""What a reward is given."""

import re
from dataclasses import dataclass

from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8
_OPEN_REASONING = re.compile(r"<think>\s*\Z")


@dataclass(frozen=True)
class Sample:
    """A reply to a prompt."""

    prompt: Prompt
    completion: str
    """The reply as text, without special tokens. It begins with the `<think>` that the template opened, if any."""
    completion_ids: list[int]
    """The ids as they were sampled, the stop token included."""
    finished: bool
    """Whether the reply ended in a stop token, rather than at the length limit."""
    continues_prompt: bool = True
    """Whether the actor went on from the prompt's own text, with no chat template between them."""

    @classmethod
    def of(cls, prompt: Prompt, ids: list[int], finished: bool, tokenizer: Tokenizer) -> "Sample":
        turns = prompt.reward_turns
        continues = turns is None or not tokenizer.has_template or turns[-1]["role"] == "assistant"
        text_ids = ids[:-1] if finished else ids  # A stop token need not be a special one.
        text, tail = tokenizer.decode(text_ids), prompt.ids[-_CONTEXT_TOKENS:]
        before = tokenizer.decode(tail)
        if continues:
            # SentencePiece drops the space before a text's first word, so decode the reply in its place.
            both = tokenizer.decode(tail + text_ids)
            text = both.removeprefix(before) if both.startswith(before) else text
        elif opened := _OPEN_REASONING.search(before):
            text = opened[0] + text
        return cls(prompt, text, ids, finished, continues)

    def __str__(self) -> str:
        content = self.prompt.content
        prompt = content if isinstance(content, str) else str(content[-1]["content"])
        return f"the reply {self.completion[:200]!r} to {prompt[-200:]!r}"

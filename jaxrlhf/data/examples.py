"""What a row of data becomes for each kind of stage."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]  # "role" and "content", and whatever else the chat template reads.
# The tools' schemas for each value of the column `environment`, or under None for all rows.
ToolsByEnvironment = dict[str | None, list[dict[str, Any]]]


@dataclass(frozen=True)
class Prompt:
    """What a model is asked to complete."""

    ids: list[int]
    content: str | list[Message]
    """As the row had it, which is how reward functions get it. A message list includes the system prompt."""
    reward_turns: list[Message] | None
    """The conversation as a reward model should see it. None for raw text, which no template may wrap."""
    columns: dict[str, Any]
    """The row's other columns."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Its tools and template variables, which a reward model's template gets too."""
    actor_turns: list[Message] | None = None
    """The conversation as the actor sees it, where neither `content` nor `reward_turns` is that."""
    source: str = field(default="", compare=False)
    """The label of its source."""
    row: str = field(default="", compare=False)
    """From `row_id`. It stays if an environment adds to the prompt."""
    task: int = field(default=0, compare=False)
    """The place of its source among a stage's `tasks`."""

    @property
    def messages(self) -> list[Message]:
        """The conversation as the actor sees it. Raw text counts as a user turn."""
        if self.actor_turns:
            return self.actor_turns
        if isinstance(self.content, list):
            return self.content
        return self.reward_turns or [{"role": "user", "content": self.content}]


def row_id(content: str | list[Message], columns: dict[str, Any]) -> str:
    """A hash of a row. It does not depend on the tokenizer, the row's place in the data, or other rows' columns."""
    filled = {str(name): value for name, value in columns.items() if value is not None}
    text = json.dumps([content, sorted(filled.items())], default=str, skipkeys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Tokens:
    """A sequence, and which of its tokens are targets. The first token never is: nothing predicts it."""

    ids: np.ndarray  # [tokens] int32
    loss_mask: np.ndarray  # [tokens] bool


@dataclass(frozen=True)
class Labelled(Tokens):
    """A prompt and a completion that someone has approved of, or not."""

    desirable: bool


@dataclass(frozen=True)
class Pair:
    """Two responses to one prompt, each with that prompt before it."""

    chosen: Tokens
    rejected: Tokens
    margin: float = 0.0

"""What a row of data becomes for each kind of stage."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]  # "role" and "content", and whatever else the chat template reads.


@dataclass(frozen=True)
class Prompt:
    """Something to reply to."""

    ids: list[int]
    content: str | list[Message]
    """As the row had it, which is how reward functions get it. A message list includes the system prompt."""
    reward_turns: list[Message] | None
    """The conversation as a reward model should see it. None for raw text, which no template may wrap."""
    columns: dict[str, Any]
    """The row's other columns."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Its tools and template variables, which a reward model's template gets too."""


@dataclass(frozen=True)
class Tokens:
    """A sequence, and which of its tokens are targets. The first token never is: nothing predicts it."""

    ids: np.ndarray  # [tokens] int32
    loss_mask: np.ndarray  # [tokens] bool


@dataclass(frozen=True)
class Pair:
    """Two replies to one prompt, each with that prompt before it."""

    chosen: Tokens
    rejected: Tokens
    margin: float = 0.0

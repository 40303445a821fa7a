"""What a reward is given."""

from dataclasses import dataclass

from jaxrlhf.data.examples import Prompt


@dataclass(frozen=True)
class Sample:
    """A reply to a prompt."""

    prompt: Prompt
    completion: str
    """The reply as text, without special tokens."""
    completion_ids: list[int]
    """The ids as they were sampled, the stop token included."""
    finished: bool
    """Whether the reply ended in a stop token, rather than at the length limit."""

"""What an environment gives back."""

from typing import Any, NamedTuple

Observation = str | list[dict[str, Any]] | None


class Step(NamedTuple):
    """An environment's answer to one of the model's turns."""

    observation: Observation
    """A string is a user turn. With `done`, the model never sees it."""
    reward: float | None = 0.0
    """The turns' rewards are summed. None adds nothing."""
    done: bool = False

"""What a run folder records, saves and restores. A stage's trainer and a `Policy` both have it."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from jaxrlhf import config
from jaxrlhf.config.policy import Policy
from jaxrlhf.core.train_state import TrainState
from jaxrlhf.errors import RunError
from jaxrlhf.hf.pretrained import Pretrained

MOST_BAD_STEPS_IN_A_ROW = 3

Settings = TypeVar("Settings", bound=config.Stage | Policy)


class RunState(Protocol):
    """`Trainer` describes its members."""

    train_states: dict[str, TrainState]
    frozen_models: list[Pretrained]
    counters: dict[str, Any]
    stop_ids: Sequence[int]
    sampling: config.Rollout | None

    def fingerprints(self) -> dict[str, str]: ...

    def chosen_settings(self) -> dict[str, Any]: ...

    def require_able_to_stop(self) -> None: ...


def require_finite_steps(bad_steps_in_a_row: int) -> None:
    if bad_steps_in_a_row >= MOST_BAD_STEPS_IN_A_ROW:
        raise RunError(
            f"The gradients of {bad_steps_in_a_row} steps in a row were not finite, and were not applied. "
            "Check the rewards' scale, lower the learning rate, or set dtype='float32'."
        )

"""Opens the `Environments` of a stage's tasks. Tasks with equal rollout settings share one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxrlhf import config
from jaxrlhf.config.sources import Task
from jaxrlhf.rollout.environments import Environments, Shared

Key = TypeVar("Key")
Made = TypeVar("Made")


def open_environments(tasks: Sequence[Task], *, is_legacy: bool = False) -> list[Environments | None]:
    """An item for each task. It is None for a task without turns."""
    shared = Shared(tasks[0].rollout.tool_concurrency)

    def make(rollout: config.Rollout) -> Environments | None:
        return Environments(rollout, is_legacy=is_legacy, shared=shared) if rollout.has_turns else None

    return once_for_equal([task.rollout for task in tasks], make)


def once_for_equal(keys: list[Key], make: Callable[[Key], Made]) -> list[Made]:
    """What `make` gives for each key. Keys are compared and not hashed, as a user's tool may have no hash."""
    made: list[Made] = []
    for place, key in enumerate(keys):
        first = keys.index(key)
        made.append(make(key) if first == place else made[first])
    return made

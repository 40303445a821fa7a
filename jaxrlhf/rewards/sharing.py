"""The distinct rewards of a run's tasks, and their names."""

import dataclasses
import re
from collections.abc import Collection, Sequence

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.tracking.names import REWARD_STATISTICS
from jaxrlhf.user_code import function_name


@dataclasses.dataclass
class SharedReward:
    """A reward of one or more tasks. It is loaded once, whatever weight each task gives it."""

    options: config.Reward
    weights: dict[int, float] = dataclasses.field(default_factory=dict)  # For each task that it scores.
    title: str = ""  # A name that no other reward has.

    @property
    def name(self) -> str:
        """Its name in metrics. Two rewards may be given the same, if no task has both."""
        return self.options.name or self.title


def shared_rewards(by_task: Sequence[Sequence[config.Reward]], reserved: Collection[str] = ()) -> list[SharedReward]:
    """The distinct rewards, in the order in which they first appear."""
    taken = [*REWARD_STATISTICS, *reserved]
    found: list[SharedReward] = []
    for task, rewards in enumerate(by_task):
        names = [reward.name for reward in rewards if reward.name]
        clashes = [name for name in names if name in taken or names.count(name) > 1]
        if clashes:
            raise UserError(f"The metric reward/{clashes[0]} is taken. Give each reward a name of its own.")
        for reward in rewards:
            shared = next((x for x in found if task not in x.weights and _scores_alike(x.options, reward)), None)
            if shared is None:
                shared = SharedReward(reward)
                found.append(shared)
            shared.weights[task] = reward.weight
    for shared in sorted(found, key=lambda each: not each.options.name):  # A default gives way to a given name.
        shared.title = _unused(shared.options.name or _default_name(shared.options), taken)
        taken.append(shared.title)
    return found


def _scores_alike(one: config.Reward, other: config.Reward) -> bool:
    """Whether they differ only in weight. For a judge the sign must match too, as that decides its worst grade."""
    if isinstance(one, config.JudgeReward) and (one.weight < 0) != (other.weight < 0):
        return False
    return dataclasses.replace(one, weight=other.weight) == other


def _unused(base: str, taken: Collection[str]) -> str:
    name = base
    number = 1
    while name in taken:
        number += 1
        name = f"{base}_{number}"
    return name


def _default_name(reward: config.Reward) -> str:
    if isinstance(reward, config.RewardFunction):
        name = function_name(reward.fn).replace("<lambda>", "function")
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return type(reward).__name__.replace("Reward", "").lower()

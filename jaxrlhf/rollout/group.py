"""The episodes of one prompt."""

import asyncio
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrlhf.batching.prefixes import common_length
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rollout.session import Session

# What `reset` or an agent may change of a prompt.
_OPENED = ("ids", "content", "reward_turns", "actor_turns", "template_options")


class Group:
    def __init__(self, number: int, prompt: Prompt, seeds: list[int], temperature: float) -> None:
        """It has an episode for each seed."""
        self.number = number
        self.seeds = seeds
        self.temperature = temperature
        self.episodes = [Episode(prompt, group=number) for _ in seeds]
        # On the host that plays it:
        self.playing = len(seeds)
        self.sessions: list[Session] = []
        self._opening: list[int] = []

    @property
    def problem_seed(self) -> int:
        """The seed for environments and agents. All its episodes get the same, as they are compared on one problem."""
        return self.seeds[0] >> 33

    def place_of(self, index: int) -> int:
        """An episode's number among the episodes of all groups."""
        return self.number * len(self.episodes) + index

    @functools.cached_property
    def opened(self) -> asyncio.Barrier:
        """Its episodes meet here after their `reset`s, so that what they share does not depend on a clock."""
        return asyncio.Barrier(len(self.episodes))

    @functools.cached_property
    def shared(self) -> int:
        """`Request.shared` for its episodes."""
        return shared_length([episode.prompt_ids for episode in self.episodes if episode.stop_reason != "error"])

    def shared_by(self, prompt: list[int]) -> int:
        """`Request.shared` for an agent's request. Agents may wait for each other, so the first to ask sets it."""
        if not self._opening:
            self._opening = prompt
        begins_alike = prompt[: len(self._opening)] == self._opening
        return len(self._opening) - 1 if begins_alike and len(self.episodes) > 1 else 0

    @property
    def has_failed(self) -> bool:
        return all(episode.stop_reason == "error" for episode in self.episodes)

    def as_data(self) -> list[dict[str, Any]]:
        """Its episodes as plain data, for the hosts that did not play it."""
        data = []
        for episode in self.episodes:
            fields = dict(vars(episode))
            fields["problem"] = {name: getattr(episode.problem, name) for name in _OPENED}
            fields["routing"] = [(start, experts.tolist()) for start, experts in episode.routing.items()]
            fields["environment"] = None
            data.append(fields)
        return data

    def take_data(self, data: list[dict[str, Any]]) -> None:
        """Fills in its episodes from another host's `as_data`."""
        for episode, fields in zip(self.episodes, data, strict=True):
            episode.problem = dataclasses.replace(episode.problem, **fields.pop("problem"))
            episode.routing = {start: np.array(experts, np.int16) for start, experts in fields.pop("routing")}
            episode.counts.update(fields.pop("counts"))
            vars(episode).update(fields)


def seeds_of(groups: int, samples: int, seeds: Sequence[int]) -> list[list[int]]:
    """Each episode's 64-bit seed follows from `seeds`, such as the run's and the step, and from its index alone."""
    return np.random.SeedSequence(seeds).generate_state(groups * samples, np.uint64).reshape(-1, samples).tolist()


def groups_of(
    prompts: Sequence[Prompt], samples: int, temperature: float, seeds: Sequence[int], first: int = 0
) -> list[Group]:
    own = seeds_of(len(prompts), samples, seeds)
    return [Group(first + index, prompt, own[index], temperature) for index, prompt in enumerate(prompts)]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in sorted(groups, key=lambda group: group.number) for episode in group.episodes]


def shared_length(prompts: Sequence[list[int]]) -> int:
    """`Request.shared` for a group. A prompt's last token goes through the model with each sample."""
    if len(prompts) < 2:
        return 0
    # In sorted order, all prompts share what the first and the last share.
    common = common_length(np.array(min(prompts)), np.array(max(prompts)))
    shortest = min(map(len, prompts))
    return min(common, shortest - 1)

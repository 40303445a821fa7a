"""A step's episodes as arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.episode import Episode


class EpisodeBatch(Batch):
    """Episodes that have ended, with those of one prompt next to each other. Their targets are the sampled tokens."""

    def __init__(
        self,
        episodes: list[Episode],
        group_size: int,
        shape: BatchShape,
        wait_for_rewards: Callable[[], Any] = lambda: None,
    ) -> None:
        self.branches = [branch for episode in episodes for branch in episode.all_branches]
        sequences = [
            TokenSequence.completing(branch["prompt_ids"], branch["completion_ids"], branch["completion_mask"])
            for branch in self.branches
        ]
        super().__init__(sequences, group_size, shape, branches=[1 + len(episode.branches) for episode in episodes])
        self.episodes = episodes
        self.wait_for_rewards = wait_for_rewards

    @functools.cached_property
    def finished(self) -> np.ndarray:
        return np.array([episode.finished for episode in self.episodes])

    @functools.cached_property
    def failed(self) -> np.ndarray:
        """Whether the environment or the agent failed. Such an episode has no score, and may have no token."""
        return np.array([episode.stop_reason == "error" for episode in self.episodes])

    @functools.cached_property
    def sampler_logprobs(self) -> np.ndarray:
        sampled = (itertools.compress(branch["logprobs"], branch["completion_mask"]) for branch in self.branches)
        return np.fromiter(itertools.chain.from_iterable(sampled), np.float32, self.size)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """The weighted sum of the rewards, or NaN. Waits for them."""
        self.wait_for_rewards()
        return np.array([episode.reward for episode in self.episodes])

    @functools.cached_property
    def scores_by_name(self) -> dict[str, np.ndarray]:
        self.wait_for_rewards()
        names = dict.fromkeys(name for episode in self.episodes for name in episode.rewards)
        return {name: np.array([episode.rewards.get(name, np.nan) for episode in self.episodes]) for name in names}

    def routing(self, shape: tuple[int, int]) -> np.ndarray:
        """The experts through which each token was sampled, and -1 where that is not known."""
        routing = np.full((self.size, *shape), -1, np.int16)
        for own, episode in zip(self.split(routing), self.episodes, strict=True):
            for start, experts in episode.routing.items():
                own[start : start + len(experts)] = experts
        return routing

    def has_signal(self) -> np.ndarray:
        """For each group, whether its scores differ."""
        groups = self.by_group(self.scores)
        return np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)

    def with_most_signal(self, count: int) -> "EpisodeBatch":
        """A batch of `count` groups: the first whose scores differ, and others only if those are too few."""
        groups = np.argsort(~self.has_signal(), kind="stable")[:count]
        chosen = self.by_group(np.arange(len(self.episodes)))[groups].ravel()
        return EpisodeBatch([self.episodes[index] for index in chosen], self.group_size, self.shape)

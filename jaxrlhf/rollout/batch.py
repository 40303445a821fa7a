"""A step's episodes as arrays."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.episode import Episode


@dataclass
class EpisodeBatch:
    """Episodes that have ended, each group with one prompt in a row.

    An array is [episodes], or a grid [episodes, width] whose column t is an episode's t-th sampled token.
    """

    episodes: list[Episode]
    group_size: int
    width: int
    shape: BatchShape
    wait_for_rewards: Callable[[], Any] = lambda: None
    old_logprobs: np.ndarray | None = None  # The actor's before this step's updates, if a pass has read them.
    is_read: np.ndarray | None = None  # If that pass left some episodes out. Theirs are then the sampler's.
    reference_logprobs: np.ndarray | None = None
    _packs: dict[bytes, Packed] = field(default_factory=dict)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([episode.completion_mask.count(True) for episode in self.episodes])

    @functools.cached_property
    def finished(self) -> np.ndarray:
        return np.array([episode.finished for episode in self.episodes])

    @functools.cached_property
    def failed(self) -> np.ndarray:
        """Whether the environment failed. Such an episode has no score."""
        return np.array([episode.stop_reason == "error" for episode in self.episodes])

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return np.arange(self.width) < self.lengths[:, None]

    @functools.cached_property
    def is_last(self) -> np.ndarray:
        return np.arange(self.width) == self.lengths[:, None] - 1

    @functools.cached_property
    def sampler_logprobs(self) -> np.ndarray:
        grid = np.zeros(self.mask.shape, np.float32)
        for row, episode, length in zip(grid, self.episodes, self.lengths, strict=True):
            row[:length] = np.fromiter(
                itertools.compress(episode.logprobs, episode.completion_mask), np.float32, length
            )
        return grid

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

    @functools.cached_property
    def packed(self) -> Packed:
        return self._pack(self.lengths > 0)  # An environment may have failed before the first turn.

    def routing(self, shape: tuple[int, int]) -> np.ndarray:
        """A grid of the experts through which each token was sampled, and -1 where that is not known."""
        grid = np.full((*self.mask.shape, *shape), -1, np.int16)
        for row, episode in zip(grid, self.episodes, strict=True):
            for start, experts in episode.routing.items():
                row[start : start + len(experts)] = experts
        return grid

    def pack_only(self, chosen: np.ndarray) -> Packed:
        """Grids keep a row for every episode. The critic and the actor ask for the same, so each is packed once."""
        if chosen.all():
            return self.packed
        if chosen.tobytes() not in self._packs:
            self._packs[chosen.tobytes()] = self._pack(chosen & (self.lengths > 0))
        return self._packs[chosen.tobytes()]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """From [episodes, ...] to [groups, samples, ...]."""
        return values.reshape(-1, self.group_size, *values.shape[1:])

    def has_signal(self) -> np.ndarray:
        """For each group, whether its scores differ."""
        groups = self.by_group(self.scores)
        return np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)

    def with_most_signal(self, count: int) -> "EpisodeBatch":
        """So many groups: the first whose scores differ, and others only if those are too few."""
        groups = np.argsort(~self.has_signal(), kind="stable")[:count]
        chosen = self.by_group(np.arange(len(self.episodes)))[groups].ravel()
        return EpisodeBatch([self.episodes[index] for index in chosen], self.group_size, self.width, self.shape)

    def _pack(self, chosen: np.ndarray) -> Packed:
        whole = consecutive(len(self.episodes), self.group_size)
        groups = [kept for group in whole if (kept := [index for index in group if chosen[index]])]
        return pack(self._sequences, groups, self.shape, width=self.width)

    @functools.cached_property
    def _sequences(self) -> list[TokenSequence]:
        return [
            TokenSequence.completing(episode.prompt_ids, episode.completion_ids, episode.completion_mask)
            for episode in self.episodes
        ]

"""A batch of scored replies, in the forms that a step needs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.rewards.combined import Scores
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.rollout.engine import Reply


@dataclass(frozen=True)
class Rollouts:
    """Replies, those to one prompt in a row. Arrays are [samples, max_new_tokens] grids, or [samples]."""

    samples: list[Sample]
    replies: list[Reply]
    group_size: int
    max_new_tokens: int
    scores: Callable[[], Scores]  # Waits until the scores are in.

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(reply.ids) for reply in self.replies])

    @functools.cached_property
    def finished(self) -> np.ndarray:
        return np.array([reply.finished for reply in self.replies])

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return np.arange(self.max_new_tokens) < self.lengths[:, None]

    @functools.cached_property
    def is_last(self) -> np.ndarray:
        return np.arange(self.max_new_tokens) == self.lengths[:, None] - 1

    @functools.cached_property
    def sampler_logprobs(self) -> np.ndarray:
        grid = np.zeros(self.mask.shape, np.float32)
        grid[self.mask] = np.concatenate([reply.logprobs for reply in self.replies])
        return grid

    def pack(self, shape: BatchShape, chosen: np.ndarray | None = None) -> Packed:
        """All samples, or the chosen ones. A group's share their prompt."""
        groups: Sequence[Any] = consecutive(len(self.samples), self.group_size)
        if chosen is not None:
            groups = [kept for group in groups if (kept := [index for index in group if chosen[index]])]
        return pack(self._sequences, groups, shape, width=self.max_new_tokens)

    @functools.cached_property
    def _sequences(self) -> list[TokenSequence]:
        """Made from the ids as they were sampled: text never turns back into the tokens that are trained on."""
        return [TokenSequence.replying(sample.prompt.ids, sample.completion_ids) for sample in self.samples]

    def has_signal(self) -> np.ndarray:
        """For each group, whether its rewards differ."""
        groups = self.scores().total.reshape(-1, self.group_size)
        return np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)

    def lines(self) -> list[dict[str, Any]]:
        """A line for each sample, as the run folder keeps it."""
        scores = self.scores()
        return [
            {
                "prompt": sample.prompt.content,
                "completion": sample.completion,
                "prompt_ids": sample.prompt.ids,
                "completion_ids": reply.ids,
                "logprobs": reply.logprobs,
                "reward": scores.total[index],
                "rewards": {name: values[index] for name, values in scores.by_name.items()},
                "finished": reply.finished,
                "weights_version": reply.version,
            }
            for index, (sample, reply) in enumerate(zip(self.samples, self.replies, strict=True))
        ]


def with_most_signal(rounds: list[Rollouts]) -> Rollouts:
    """One round's worth of groups: the first whose rewards differ, and others only if those are too few."""
    first = rounds[0]
    groups = np.argsort(~np.concatenate([drawn.has_signal() for drawn in rounds]), kind="stable")
    chosen = (groups[:, None] * first.group_size + np.arange(first.group_size)).ravel()[: len(first.samples)]
    samples = [sample for drawn in rounds for sample in drawn.samples]
    replies = [reply for drawn in rounds for reply in drawn.replies]
    scores = Scores.joined([drawn.scores() for drawn in rounds]).select(chosen)
    return Rollouts(
        [samples[i] for i in chosen],
        [replies[i] for i in chosen],
        first.group_size,
        first.max_new_tokens,
        lambda: scores,
    )

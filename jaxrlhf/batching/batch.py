"""Sequences for a model's passes, and the layout of their per-token arrays."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.packing import pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape


class Batch:
    """A [tokens] array is flat: the first episode's targets, then the second's, and so on.

    The targets are the tokens that are trained on, so prompts and tools' results are not among them.
    An episode is one of `sequences`, or as many consecutive ones as `branches` says. The model reads each by itself.
    Each `group_size` consecutive episodes are a group, and begin alike. With `together`, a group stays in one shard.
    """

    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        group_size: int,
        shape: BatchShape,
        *,
        together: bool = False,
        branches: Sequence[int] | None = None,
    ) -> None:
        self._sequences = sequences
        self._together = together
        self._packs: dict[bytes, Packed] = {}
        self._branches = np.ones(len(sequences), int) if branches is None else np.array(branches, int)
        self._branch_lengths = np.array([len(sequence.read_at) for sequence in sequences], int)
        self.group_size = group_size
        self.shape = shape
        self.ends = np.cumsum(self._branch_lengths)[np.cumsum(self._branches) - 1]
        self.lengths = np.diff(self.ends, prepend=0)
        self.starts = self.ends - self.lengths
        self.size = int(self.lengths.sum())

    @property
    def is_branch_end(self) -> np.ndarray:
        """[tokens]: 1 at the end of each branch."""
        return self.at(np.cumsum(self._branch_lengths)[self._branch_lengths > 0] - 1, 1.0)

    def packed(self, chosen: np.ndarray | None = None) -> Packed:
        """All sequences as microbatches, or those that a mask chooses. It is cached, as several models ask for it."""
        kept = self._branch_lengths > 0
        if chosen is not None:
            kept &= np.repeat(chosen, self._branches)
        key = kept.tobytes()
        if key not in self._packs:
            group_of = np.repeat(np.arange(len(self._branches)) // self.group_size, self._branches).tolist()
            runs = itertools.groupby(np.flatnonzero(kept).tolist(), key=lambda index: group_of[index])
            groups = [list(indices) for _, indices in runs]
            self._packs[key] = pack(self._sequences, groups, self.shape, together=self._together)
        return self._packs[key]

    def per_token(self, values: np.ndarray) -> np.ndarray:
        """From [episodes] to [tokens]."""
        return np.repeat(values, self.lengths)

    def at(self, places: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        """[tokens] with these values at some places, such as `starts`, and 0 elsewhere."""
        flat = np.zeros(self.size)
        flat[places] = values
        return flat

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From [tokens] to [episodes]."""
        has_tokens = self.lengths > 0
        sums = np.zeros(len(self.lengths))
        sums[has_tokens] = np.add.reduceat(values, self.starts[has_tokens], dtype=float)
        return sums

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[start:end] for start, end in zip(self.starts, self.ends, strict=True)]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """From [episodes, ...] to [groups, samples, ...]."""
        return values.reshape(-1, self.group_size, *values.shape[1:])

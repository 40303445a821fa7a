"""Sequences for a model's passes, and the layout of their per-token arrays."""

from collections.abc import Sequence

import numpy as np

from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape


class Batch:
    """A per-token array is flat: the first sequence's targets, then the second's, and so on.

    Each `group_size` sequences in a row begin alike. With `together`, they must stay in one shard.
    """

    def __init__(
        self, sequences: Sequence[TokenSequence], group_size: int, shape: BatchShape, *, together: bool = False
    ) -> None:
        self._sequences = sequences
        self._together = together
        self._packs: dict[bytes, Packed] = {}
        self.group_size = group_size
        self.shape = shape
        self.lengths = np.array([len(sequence.read_at) for sequence in sequences], int)
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.size = int(self.lengths.sum())

    def packed(self, chosen: np.ndarray | None = None) -> Packed:
        """Of all sequences, or of those that a mask chooses. Several models ask for the same, so it is kept."""
        kept = self.lengths > 0 if chosen is None else chosen & (self.lengths > 0)
        key = kept.tobytes()
        if key not in self._packs:
            groups = ([index for index in group if kept[index]] for group in consecutive(len(kept), self.group_size))
            self._packs[key] = pack(self._sequences, list(filter(None, groups)), self.shape, together=self._together)
        return self._packs[key]

    def per_token(self, values: np.ndarray) -> np.ndarray:
        """From [sequences] to [tokens]."""
        return np.repeat(values, self.lengths)

    def at(self, places: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        """[tokens] with these values at some places, such as `starts`, and 0 elsewhere."""
        flat = np.zeros(self.size)
        flat[places] = values
        return flat

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From [tokens] to [sequences]."""
        has_tokens = self.lengths > 0
        sums = np.zeros(len(self.lengths))
        sums[has_tokens] = np.add.reduceat(values, self.starts[has_tokens], dtype=float)
        return sums

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[start:end] for start, end in zip(self.starts, self.ends, strict=True)]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """From [sequences, ...] to [groups, samples, ...]."""
        return values.reshape(-1, self.group_size, *values.shape[1:])

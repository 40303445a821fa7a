"""The one batch format that every model pass takes.

Each data-parallel shard has one flat line of tokens: the prefix tree of its sequences, in depth-first order. So what
sequences have in common, such as a system prompt or a group's prompt, stands once. A token's descendants follow it
directly, and they are the tokens that see it, so one number for each token is the whole attention mask.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxrlhf.batching.shapes import BatchShape


class Microbatch(NamedTuple):
    """On the host or on devices. Each array is [shards, size], and its used slots come first."""

    token_ids: Any
    positions: Any
    token_types: Any  # The segment of a text pair, for encoders that tell them apart.
    subtree_ends: Any  # Token j is seen by the tokens from j up to this. An unused slot sees only itself.
    parents: Any  # The token before it in its sequence, or -1.
    target_indices: Any  # Which token each target reads.
    target_labels: Any
    target_sequences: Any  # The sequence's number in the shard. Its targets are adjacent.
    target_mask: Any

    @property
    def size(self) -> int:
        return self.token_ids.shape[1]

    @property
    def used(self) -> Any:
        """In a decoder, which slots can matter to a target."""
        return np.arange(self.size) <= ((self.target_indices + 1) * self.target_mask).max(1, keepdims=True) - 1


@dataclass(frozen=True)
class PlacedMicrobatch:
    """A batch, and where each of its targets belongs in a [sequences, targets] grid."""

    batch: Microbatch
    grid_rows: np.ndarray  # [shards, size]
    grid_columns: np.ndarray  # [shards, size]

    @functools.cached_property
    def _runs(self) -> list[tuple[tuple[int, slice], tuple[int, slice]]]:
        """Each sequence's targets in the batch and in a grid. Slices copy many times faster than indices do."""
        used = self.batch.target_mask
        shards, starts = np.nonzero(used & (self.grid_columns == 0))
        counts = np.diff(used.cumsum().reshape(used.shape)[shards, starts], append=used.sum() + 1)
        runs = zip(*(x.tolist() for x in (shards, starts, self.grid_rows[shards, starts], counts)), strict=True)
        return [((shard, slice(start, start + count)), (row, slice(count))) for shard, start, row, count in runs]

    def take(self, values: np.ndarray | float) -> np.ndarray:
        """Lays a grid, a value for each sequence, or one value for all along the targets, with 0 in unused slots."""
        values = np.asarray(values)
        if values.ndim < 2:
            return np.where(self.batch.target_mask, values[self.grid_rows] if values.ndim else values, 0)
        taken = np.zeros((*self.grid_rows.shape, *values.shape[2:]), values.dtype)
        for in_batch, in_grid in self._runs:
            taken[in_batch] = values[in_grid]
        return taken

    def put(self, values: np.ndarray, grid: np.ndarray) -> None:
        for in_batch, in_grid in self._runs:
            grid[in_grid] = values[in_batch]


@dataclass(frozen=True)
class Packed:
    """Sequences as microbatches."""

    microbatches: list[PlacedMicrobatch]
    grid_shape: tuple[int, int]  # The number of sequences, and the most targets that one has.
    spans: np.ndarray  # [sequences, 2]: from where to where each has tokens of its own.
    shape: "BatchShape"

    @property
    def token_count(self) -> int:
        """In all lines. What a shard's sequences share counts once."""
        return int(np.diff(self.spans).sum())

    @property
    def target_count(self) -> int:
        return sum(int(placed.batch.target_mask.sum()) for placed in self.microbatches)

    @property
    def slot_count(self) -> int:
        return sum(placed.batch.token_ids.size for placed in self.microbatches)

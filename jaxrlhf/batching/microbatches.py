"""The one batch format that every model pass takes.

A microbatch holds each distinct token once, in one flat line for each data-parallel shard. Projections and MLPs run on
that line. For attention, an index gathers the line into rows of ordinary segments. So sequences with a common
beginning, such as the replies to one prompt, share its tokens, and attention needs nothing but segment ids.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Microbatch(NamedTuple):
    """One microbatch, on the host or on devices. Unused slots are told by `segment_ids` and `target_mask` alone."""

    token_ids: Any  # [shards, tokens]
    positions: Any  # [shards, tokens]
    token_types: Any  # [shards, tokens]: the segment of a text pair, for encoders that tell them apart
    cell_indices: Any  # [shards, rows, row_length]: which token stands in each cell of the attention rows
    segment_ids: Any  # [shards, rows, row_length]: 0 in unused cells
    token_cell_indices: Any  # [shards, tokens]: a cell that holds each token, counted along all rows
    target_indices: Any  # [shards, targets]: which token each target reads; used slots come first
    target_labels: Any  # [shards, targets]
    target_sequences: Any  # [shards, targets]: the sequence's number in the shard; its targets are adjacent
    target_mask: Any  # [shards, targets]


@dataclass(frozen=True)
class PlacedMicrobatch:
    """A batch, and where each of its targets belongs in a [sequences, targets] grid."""

    batch: Microbatch
    grid_rows: np.ndarray  # [shards, targets]
    grid_columns: np.ndarray  # [shards, targets]
    used: int  # The most tokens or targets that a shard has.

    def cut(self, tokens: int) -> "PlacedMicrobatch":
        """Without the slots from `tokens` on, which must be unused."""
        batch = Microbatch(*(array[:, :tokens] if array.ndim == 2 else array for array in self.batch))
        return PlacedMicrobatch(batch, self.grid_rows[:, :tokens], self.grid_columns[:, :tokens], self.used)

    def take(self, values: np.ndarray | float) -> np.ndarray:
        """Lays a grid, a value for each sequence, or one value for all along the targets, with 0 in unused slots."""
        values = np.asarray(values)
        return np.where(self.batch.target_mask, values[(self.grid_rows, self.grid_columns)[: values.ndim]], 0)

    def put(self, values: np.ndarray, grid: np.ndarray) -> None:
        used = self.batch.target_mask
        grid[self.grid_rows[used], self.grid_columns[used]] = values[used]


@dataclass(frozen=True)
class Packed:
    """Sequences as microbatches."""

    microbatches: list[PlacedMicrobatch]
    grid_shape: tuple[int, int]  # The number of sequences, and the most targets that one has.
    token_count: int  # Distinct tokens, over all microbatches.
    target_count: int
    spans: np.ndarray  # [sequences, 2]: from where to where each has tokens of its own.

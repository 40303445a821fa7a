"""The one batch format that every model pass takes.

A microbatch holds each distinct token once, in one flat line for each data-parallel shard. Projections and MLPs run on
that line. For attention, an index gathers the line into rows of ordinary segments. So sequences with a common
beginning, such as the replies to one prompt, share its tokens, and attention needs nothing but segment ids.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf.data.examples import Tokens


@dataclass(frozen=True)
class Query:
    """A sequence to run through a model, and the places whose outputs are wanted: its targets."""

    ids: np.ndarray  # [tokens]
    read_at: np.ndarray  # [targets], indices into ids
    labels: np.ndarray  # [targets], the token that each target predicts
    positions: np.ndarray | None = None  # [tokens], where they are not 0, 1, 2, ...
    token_types: np.ndarray | None = None  # [tokens], where they are not all 0

    @classmethod
    def predicting(cls, tokens: Tokens) -> "Query":
        """Reads just before each masked token. What follows the last such place cannot matter, and is left out."""
        [targets] = np.nonzero(tokens.loss_mask)
        return cls(tokens.ids[: targets[-1]], targets - 1, tokens.ids[targets])

    @classmethod
    def replying(cls, prompt: list[int], reply: list[int]) -> "Query":
        """Reads just before each of the reply's tokens."""
        return cls(np.array(prompt + reply[:-1]), np.arange(len(reply)) + len(prompt) - 1, np.array(reply))

    @classmethod
    def reading(cls, ids: Sequence[int] | np.ndarray, index: int) -> "Query":
        """Reads at one token, as a classifier does."""
        return cls(np.asarray(ids, np.int32), np.array([index]), np.zeros(1, np.int32))


class Batch(NamedTuple):
    """One microbatch, on the host or on devices. Unused slots are told by `segment_ids` and `target_mask` alone."""

    token_ids: Any  # [shards, tokens]
    positions: Any  # [shards, tokens]
    token_types: Any  # [shards, tokens]: the segment of a text pair, for encoders that tell them apart
    cell_tokens: Any  # [shards, rows, row_length]: which token stands in each cell of the attention rows
    segment_ids: Any  # [shards, rows, row_length]: 0 in unused cells
    token_cells: Any  # [shards, tokens]: a cell that holds each token, counted along all rows
    target_tokens: Any  # [shards, targets]: which token each target reads; used slots come first
    target_labels: Any  # [shards, targets]
    target_queries: Any  # [shards, targets]: the query's number within the shard; a query's targets are adjacent
    target_mask: Any  # [shards, targets]


@dataclass(frozen=True)
class BatchShape:
    """The sizes of every microbatch of one kind."""

    shards: int
    tokens: int
    rows: int
    row_length: int
    shorter: tuple[int, ...] = ()  # Smaller values of `tokens`, for microbatches that are far from full.

    @classmethod
    def fitting(
        cls,
        shards: int,
        tokens: int,
        longest: int,
        *,
        typical: float | None = None,
        reuse: float = 1,
        longest_group: int = 0,
        multiple: int = 8,
        is_plain: bool = False,
    ) -> "BatchShape":
        """About `tokens` a shard, and at least the longest sequence, or the longest group that must stay together.

        The `typical` length of a sequence, and the number of sequences that `reuse` a token on average, size the
        attention rows. A wrong guess costs only speed.
        """
        tokens = _round_up(max(tokens, longest, longest_group), multiple)
        row_length = _round_up(longest, multiple)
        typical = typical or longest / 2
        per_row = max(row_length / typical - 0.5, 1)  # Half a sequence's room is lost at the end of a row.
        rows = max(math.ceil(1.1 * reuse * tokens / typical / per_row), 2)  # A spare row is cheaper than a microbatch.
        if reuse == 1 and rows * row_length**2 >= tokens**2:
            rows, row_length = 1, tokens  # One long row is then less work.
        elif is_plain and line_is_cheaper(tokens, rows, row_length):
            rows *= 3  # They only describe the mask then, and should never be what fills up.
        return cls(shards, tokens, rows, row_length)

    def empty(self) -> Batch:
        def zeros(*shape: int, dtype: type = np.int32) -> np.ndarray:
            return np.zeros((self.shards, *shape), dtype)

        line, cells = self.tokens, (self.rows, self.row_length)
        return Batch(
            token_ids=zeros(line),
            positions=zeros(line),
            token_types=zeros(line),
            cell_tokens=zeros(*cells),
            segment_ids=zeros(*cells),
            token_cells=zeros(line),
            target_tokens=zeros(line),
            target_labels=zeros(line),
            target_queries=zeros(line),
            target_mask=zeros(line, dtype=bool),
        )


def line_is_cheaper(tokens: int, rows: int, row_length: int) -> bool:
    """Whether attention under a free mask is less work on the line itself, of which it skips about a third."""
    return 2 * tokens**2 <= 3 * rows * row_length**2


@dataclass(frozen=True)
class Microbatch:
    """A batch, and where each of its targets belongs in a [queries, targets] grid."""

    batch: Batch
    grid_rows: np.ndarray  # [shards, targets]
    grid_columns: np.ndarray  # [shards, targets]
    used: int  # The most tokens or targets that a shard has.

    def cut(self, tokens: int) -> "Microbatch":
        """Without the slots from `tokens` on, which must be unused."""
        batch = Batch(*(array[:, :tokens] if array.ndim == 2 else array for array in self.batch))
        return Microbatch(batch, self.grid_rows[:, :tokens], self.grid_columns[:, :tokens], self.used)

    def take(self, values: np.ndarray | float) -> np.ndarray:
        """Lays a grid, a value for each query, or one value for all along the targets, with 0 in unused slots."""
        values = np.asarray(values)
        return np.where(self.batch.target_mask, values[(self.grid_rows, self.grid_columns)[: values.ndim]], 0)

    def put(self, values: np.ndarray, grid: np.ndarray) -> None:
        used = self.batch.target_mask
        grid[self.grid_rows[used], self.grid_columns[used]] = values[used]


@dataclass(frozen=True)
class Packed:
    """Queries as microbatches."""

    microbatches: list[Microbatch]
    grid_shape: tuple[int, int]  # The number of queries, and the most targets that one has.
    token_count: int  # Distinct tokens, over all microbatches.
    target_count: int


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

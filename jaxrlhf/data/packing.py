"""Packs sequences into the one batch format that every model pass takes.

A microbatch holds each distinct token once, in one flat line for each data-parallel shard. Projections and MLPs run on
that line. For attention, an index gathers the line into rows of ordinary segments. So sequences with a common
beginning, such as the replies to one prompt, share its tokens, and attention needs nothing but segment ids.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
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


def pack(
    queries: Sequence[Query],
    groups: Sequence[Sequence[int]],
    shape: BatchShape,
    *,
    together: bool = False,
    width: int = 0,
) -> Packed:
    """Packs the queries that `groups` names by index, first fit and largest first.

    The queries of a group share their common beginning, so an encoder's must each be a group of their own. With
    `together`, a group stays in one shard, in order; otherwise it is split where that fills space. Grids are at least
    `width` targets wide.
    """
    ordered = sorted(groups, key=lambda group: -sum(len(queries[index].ids) for index in group))
    members = [[(index, queries[index]) for index in group] for group in ordered]
    shards = _fill(members, shape, together, into_gaps=False)
    if not together and len(shards) > shape.shards and any(len(group) > 1 for group in groups):
        # Splitting a group repeats its prompt, which is worth it only if that saves a microbatch.
        tight = _fill(members, shape, together, into_gaps=True)
        shards = min(shards, tight, key=lambda shards: math.ceil(len(shards) / shape.shards))
    return Packed(
        [_write(shards[start : start + shape.shards], shape) for start in range(0, len(shards), shape.shards)],
        (len(queries), max([width, *(len(query.read_at) for query in queries)])),
        sum(shard.tokens for shard in shards),
        sum(shard.targets for shard in shards),
    )


def consecutive(count: int, size: int = 1) -> list[range]:
    """The numbers below `count` in groups of `size`."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


class _Placement(NamedTuple):
    grid_row: int
    query: Query
    tokens: np.ndarray  # Where each of the query's tokens is in the shard's line.
    row: int
    column: int


@dataclass
class _Shard:
    shape: BatchShape
    tokens: int = 0
    targets: int = 0
    row_ends: list[int] = field(default_factory=list)
    placements: list[_Placement] = field(default_factory=list)

    def add(self, members: list[tuple[int, Query]], shared: int) -> bool:
        """Takes all of the queries, whose first `shared` tokens are the same, or none."""
        tokens = self.tokens + shared + sum(len(query.ids) - shared for _, query in members)
        targets = self.targets + sum(len(query.read_at) for _, query in members)
        if max(tokens, targets) > self.shape.tokens:
            return False
        row_ends = list(self.row_ends) or [0] * self.shape.rows
        placements, start = [], self.tokens + shared
        for index, query in members:
            length = len(query.ids)
            row = next((row for row, end in enumerate(row_ends) if end + length <= self.shape.row_length), None)
            if row is None:
                return False
            places = np.r_[self.tokens : self.tokens + shared, start : start + length - shared]
            placements.append(_Placement(index, query, places, row, row_ends[row]))
            row_ends[row] += length
            start += length - shared
        self.tokens, self.targets, self.row_ends = tokens, targets, row_ends
        self.placements += placements
        return True

    def add_some(self, members: list[tuple[int, Query]], shared: int) -> int:
        """Takes as many of the first queries as fit, and gives their number."""
        return next((count for count in range(len(members), 0, -1) if self.add(members[:count], shared)), 0)


def _fill(groups: list[list[tuple[int, Query]]], shape: BatchShape, together: bool, into_gaps: bool) -> list[_Shard]:
    shards: list[_Shard] = []
    for members in groups:
        shared = _common_length([query.ids for _, query in members])
        while members and not any(shard.add(members, shared) for shard in shards):
            placed = shards[-1].add_some(members, shared) if into_gaps and shards else 0
            if not placed:
                shards.append(shard := _Shard(shape))
                placed = len(members) * shard.add(members, shared) if together else shard.add_some(members, shared)
            if not placed:
                raise ValueError(f"Queries of {[len(query.ids) for _, query in members]} tokens do not fit {shape}.")
            members = members[placed:]
    return shards


def _write(shards: list[_Shard], shape: BatchShape) -> Microbatch:
    batch = shape.empty()
    grid_rows, grid_columns = np.zeros_like(batch.target_tokens), np.zeros_like(batch.target_tokens)
    for s, shard in enumerate(shards):
        next_target = 0
        for number, (grid_row, query, tokens, row, column) in enumerate(shard.placements):
            columns = column + np.arange(len(tokens))
            batch.token_ids[s, tokens] = query.ids
            batch.positions[s, tokens] = np.arange(len(tokens)) if query.positions is None else query.positions
            batch.cell_tokens[s, row, columns] = tokens
            batch.segment_ids[s, row, columns] = number + 1
            batch.token_cells[s, tokens] = row * shape.row_length + columns
            targets = slice(next_target, next_target := next_target + len(query.read_at))
            batch.target_tokens[s, targets] = tokens[query.read_at]
            batch.target_labels[s, targets] = query.labels
            batch.target_queries[s, targets] = number
            batch.target_mask[s, targets] = True
            grid_rows[s, targets], grid_columns[s, targets] = grid_row, np.arange(len(query.read_at))
    return Microbatch(batch, grid_rows, grid_columns)


def _common_length(sequences: list[np.ndarray]) -> int:
    shortest = min(map(len, sequences))
    same = np.all([sequence[:shortest] == sequences[0][:shortest] for sequence in sequences], axis=0)
    return shortest if same.all() else int(same.argmin())


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

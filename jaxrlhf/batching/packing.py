"""Packs sequences into microbatches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.microbatches import Packed, PlacedMicrobatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape

_GROUPS_AT_A_TIME = 1024  # First fit is quadratic. Each further lot of so many leaves at most one shard part empty.

_Members = list[tuple[int, TokenSequence]]  # Of a group, each with its index.


def pack(
    sequences: Sequence[TokenSequence],
    groups: Sequence[Sequence[int]],
    shape: BatchShape,
    *,
    together: bool = False,
    width: int = 0,
) -> Packed:
    """Packs the sequences that `groups` names by index, first fit and largest first.

    The sequences of a group share their common beginning, so an encoder's must each be a group of their own. With
    `together`, a group stays in one shard, in order; otherwise it is split where that fills space. Grids are at least
    `width` targets wide.
    """
    ordered = sorted(groups, key=lambda group: -sum(len(sequences[index].ids) for index in group))
    members = [[(index, sequences[index]) for index in group] for group in ordered]
    shards = _fill(members, shape, together, into_gaps=False)
    if not together and len(shards) > shape.shards and any(len(group) > 1 for group in groups):
        # Splitting a group repeats its prompt, which is worth it only if that saves a microbatch.
        tight = _fill(members, shape, together, into_gaps=True)
        shards = min(shards, tight, key=lambda shards: math.ceil(len(shards) / shape.shards))
    return Packed(
        [_write(shards[start : start + shape.shards], shape) for start in range(0, len(shards), shape.shards)],
        (len(sequences), max([width, *(len(sequence.read_at) for sequence in sequences)])),
        sum(shard.tokens for shard in shards),
        sum(shard.targets for shard in shards),
        np.array([(p.shared, len(p.sequence.ids)) for shard in shards for p in shard.placements]).reshape(-1, 2),
    )


def consecutive(count: int, size: int = 1) -> list[range]:
    """The numbers below `count` in groups of `size`."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


class _Placement(NamedTuple):
    grid_row: int
    sequence: TokenSequence
    shared: int  # Its first tokens, which an earlier sequence has put into the line.
    shared_start: int  # Where those are in the line.
    own_start: int  # Where the others are.
    row: int
    column: int


@dataclass
class _Shard:
    shape: BatchShape
    tokens: int = 0
    targets: int = 0
    row_ends: list[int] = field(default_factory=list)
    placements: list[_Placement] = field(default_factory=list)

    def add(self, members: _Members, shared: int, at_least: int) -> int:
        """Takes as many of the first sequences as fit, or none if those are too few, and gives their number.

        Their first `shared` tokens are the same.
        """
        shape, tokens, targets = self.shape, self.tokens, self.targets
        row_ends, placements = list(self.row_ends) or [0] * shape.rows, list[_Placement]()
        for index, sequence in members:
            length, reused = len(sequence.ids), shared if placements else 0
            row = next((row for row, end in enumerate(row_ends) if end + length <= shape.row_length), None)
            if row is None or max(tokens + length - reused, targets + len(sequence.read_at)) > shape.tokens:
                break
            placements.append(_Placement(index, sequence, reused, self.tokens, tokens, row, row_ends[row]))
            tokens, targets = tokens + length - reused, targets + len(sequence.read_at)
            row_ends[row] += length
        if len(placements) < at_least:
            return 0
        self.tokens, self.targets, self.row_ends = tokens, targets, row_ends
        self.placements += placements
        return len(placements)

    def room(self) -> tuple[int, ...]:
        """Free tokens, targets and cells, and the most free cells in one row."""
        shape, ends = self.shape, self.row_ends
        cells = shape.rows * shape.row_length - sum(ends)
        return shape.tokens - self.tokens, shape.tokens - self.targets, cells, shape.row_length - min(ends)


def _fill(groups: list[_Members], shape: BatchShape, together: bool, into_gaps: bool) -> list[_Shard]:
    lots = math.ceil(len(groups) / _GROUPS_AT_A_TIME)  # Each takes every so-manyth group, and so some of each size.
    return [shard for lot in range(lots) for shard in _first_fit(groups[lot::lots], shape, together, into_gaps)]


def _first_fit(groups: list[_Members], shape: BatchShape, together: bool, into_gaps: bool) -> list[_Shard]:
    shards: list[_Shard] = []
    rooms = np.zeros((4, sum(map(len, groups))), int)  # Of each shard, so that most need not be asked.
    for members in groups:
        shared = _common_length([sequence.ids for _, sequence in members])
        while members:
            has_room = (rooms[:, : len(shards)] >= np.array(_need(members, shared))[:, None]).all(0)
            home = next(
                (index for index in np.flatnonzero(has_room) if shards[index].add(members, shared, len(members))), None
            )
            placed = len(members)
            if home is None:
                home, placed = len(shards) - 1, shards[-1].add(members, shared, 1) if into_gaps and shards else 0
            if not placed:
                shards.append(shard := _Shard(shape))
                home += 1
                placed = shard.add(members, shared, len(members) if together else 1)
            if not placed:
                lengths = [len(sequence.ids) for _, sequence in members]
                raise ValueError(f"Sequences of {lengths} tokens do not fit {shape}.")
            rooms[:, home], members = shards[home].room(), members[placed:]
    return shards


def _need(members: _Members, shared: int) -> tuple[int, ...]:
    """As `_Shard.room`."""
    lengths = [len(sequence.ids) for _, sequence in members]
    targets = sum(len(sequence.read_at) for _, sequence in members)
    return sum(lengths) - shared * (len(lengths) - 1), targets, sum(lengths), max(lengths)


def _write(shards: list[_Shard], shape: BatchShape) -> PlacedMicrobatch:
    batch = shape.empty()
    grid_rows, grid_columns = np.zeros_like(batch.target_indices), np.zeros_like(batch.target_indices)
    counting = np.arange(max(shape.tokens, shape.row_length))
    for s, shard in enumerate(shards):
        next_target = 0
        for number, (grid_row, sequence, shared, shared_start, start, row, column) in enumerate(shard.placements):
            length = len(sequence.ids)
            own, cells = slice(start, start + length - shared), slice(column, column + length)
            batch.token_ids[s, own] = sequence.ids[shared:]
            batch.positions[s, own] = (counting if sequence.positions is None else sequence.positions)[shared:length]
            if sequence.token_types is not None:
                batch.token_types[s, own] = sequence.token_types[shared:]
            tokens = np.concatenate([counting[shared_start : shared_start + shared], counting[own]])
            batch.cell_indices[s, row, cells] = tokens
            batch.segment_ids[s, row, cells] = number + 1
            batch.token_cell_indices[s, tokens] = row * shape.row_length + counting[cells]
            targets = slice(next_target, next_target := next_target + len(sequence.read_at))
            batch.target_indices[s, targets] = tokens[sequence.read_at]
            batch.target_labels[s, targets] = sequence.labels
            batch.target_sequences[s, targets] = number
            batch.target_mask[s, targets] = True
            grid_rows[s, targets], grid_columns[s, targets] = grid_row, counting[: len(sequence.read_at)]
    return PlacedMicrobatch(batch, grid_rows, grid_columns, max(max(shard.tokens, shard.targets) for shard in shards))


def _common_length(sequences: list[np.ndarray]) -> int:
    shortest = min(map(len, sequences))
    if len(sequences) == 1:
        return shortest
    same = np.all([sequence[:shortest] == sequences[0][:shortest] for sequence in sequences], axis=0)
    return shortest if same.all() else int(same.argmin())

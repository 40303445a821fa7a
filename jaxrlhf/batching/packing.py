"""Packs sequences into microbatches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.microbatches import Packed, PlacedMicrobatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape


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
    )


def consecutive(count: int, size: int = 1) -> list[range]:
    """The numbers below `count` in groups of `size`."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


class _Placement(NamedTuple):
    grid_row: int
    sequence: TokenSequence
    tokens: np.ndarray  # Where each of the sequence's tokens is in the shard's line.
    row: int
    column: int


@dataclass
class _Shard:
    shape: BatchShape
    tokens: int = 0
    targets: int = 0
    row_ends: list[int] = field(default_factory=list)
    placements: list[_Placement] = field(default_factory=list)

    def add(self, members: list[tuple[int, TokenSequence]], shared: int) -> bool:
        """Takes all of the sequences, whose first `shared` tokens are the same, or none."""
        tokens = self.tokens + shared + sum(len(sequence.ids) - shared for _, sequence in members)
        targets = self.targets + sum(len(sequence.read_at) for _, sequence in members)
        if max(tokens, targets) > self.shape.tokens:
            return False
        row_ends = list(self.row_ends) or [0] * self.shape.rows
        placements, start = [], self.tokens + shared
        for index, sequence in members:
            length = len(sequence.ids)
            row = next((row for row, end in enumerate(row_ends) if end + length <= self.shape.row_length), None)
            if row is None:
                return False
            places = np.r_[self.tokens : self.tokens + shared, start : start + length - shared]
            placements.append(_Placement(index, sequence, places, row, row_ends[row]))
            row_ends[row] += length
            start += length - shared
        self.tokens, self.targets, self.row_ends = tokens, targets, row_ends
        self.placements += placements
        return True

    def add_some(self, members: list[tuple[int, TokenSequence]], shared: int) -> int:
        """Takes as many of the first sequences as fit, and gives their number."""
        return next((count for count in range(len(members), 0, -1) if self.add(members[:count], shared)), 0)


def _fill(
    groups: list[list[tuple[int, TokenSequence]]], shape: BatchShape, together: bool, into_gaps: bool
) -> list[_Shard]:
    shards: list[_Shard] = []
    for members in groups:
        shared = _common_length([sequence.ids for _, sequence in members])
        while members and not any(shard.add(members, shared) for shard in shards):
            placed = shards[-1].add_some(members, shared) if into_gaps and shards else 0
            if not placed:
                shards.append(shard := _Shard(shape))
                placed = len(members) * shard.add(members, shared) if together else shard.add_some(members, shared)
            if not placed:
                raise ValueError(
                    f"Sequences of {[len(sequence.ids) for _, sequence in members]} tokens do not fit {shape}."
                )
            members = members[placed:]
    return shards


def _write(shards: list[_Shard], shape: BatchShape) -> PlacedMicrobatch:
    batch = shape.empty()
    grid_rows, grid_columns = np.zeros_like(batch.target_indices), np.zeros_like(batch.target_indices)
    for s, shard in enumerate(shards):
        next_target = 0
        for number, (grid_row, sequence, tokens, row, column) in enumerate(shard.placements):
            columns = column + np.arange(len(tokens))
            batch.token_ids[s, tokens] = sequence.ids
            batch.positions[s, tokens] = np.arange(len(tokens)) if sequence.positions is None else sequence.positions
            batch.token_types[s, tokens] = 0 if sequence.token_types is None else sequence.token_types
            batch.cell_indices[s, row, columns] = tokens
            batch.segment_ids[s, row, columns] = number + 1
            batch.token_cell_indices[s, tokens] = row * shape.row_length + columns
            targets = slice(next_target, next_target := next_target + len(sequence.read_at))
            batch.target_indices[s, targets] = tokens[sequence.read_at]
            batch.target_labels[s, targets] = sequence.labels
            batch.target_sequences[s, targets] = number
            batch.target_mask[s, targets] = True
            grid_rows[s, targets], grid_columns[s, targets] = grid_row, np.arange(len(sequence.read_at))
    return PlacedMicrobatch(batch, grid_rows, grid_columns, max(max(shard.tokens, shard.targets) for shard in shards))


def _common_length(sequences: list[np.ndarray]) -> int:
    shortest = min(map(len, sequences))
    same = np.all([sequence[:shortest] == sequences[0][:shortest] for sequence in sequences], axis=0)
    return shortest if same.all() else int(same.argmin())

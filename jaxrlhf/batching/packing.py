"""Packs sequences into microbatches."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxrlhf.batching.binning import assign
from jaxrlhf.batching.microbatches import Microbatch, Packed, PlacedMicrobatch
from jaxrlhf.batching.prefixes import depth_first
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape


def pack(
    sequences: Sequence[TokenSequence], groups: Sequence[Sequence[int]], shape: BatchShape, *, together: bool = False
) -> Packed:
    """Packs the sequences that `groups` names by index. Those in one shard share every prefix that they have in common.

    With `together`, a group stays in one shard, and its targets in order.
    """
    bounds = _target_bounds(sequences)
    microbatches: list[PlacedMicrobatch] = []
    spans: list[tuple[int, int]] = []
    for size, shards in assign(sequences, groups, shape, together):
        placed = PlacedMicrobatch(shape.empty(size), [])
        for number, shard in enumerate(shards):
            indices = [index for item in shard.items for index in item.indices]
            members = [sequences[index] for index in indices]
            arrays = Microbatch(*(array[number] for array in placed.batch))
            spans += _write_shard(arrays, members, shape.shares_prefixes)
            for index, own in zip(indices, itertools.pairwise(_target_bounds(members)), strict=True):
                placed.places.append(((number, slice(*own)), slice(bounds[index], bounds[index + 1])))
        microbatches.append(placed)
    return Packed(microbatches, bounds[-1], np.array(spans, int).reshape(-1, 2), shape)


def consecutive(count: int, size: int = 1) -> list[range]:
    """The numbers below `count` in groups of `size`."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _target_bounds(sequences: Sequence[TokenSequence]) -> list[int]:
    return list(itertools.accumulate((len(sequence.read_at) for sequence in sequences), initial=0))


def _write_shard(shard: Microbatch, sequences: list[TokenSequence], shares: bool) -> list[tuple[int, int]]:
    """Writes one shard's tokens and targets, and gives the span of the tokens that each sequence added."""
    counting = np.arange(len(shard.token_ids))
    if shares:
        order, shared = depth_first([sequence.ids for sequence in sequences])
    else:
        order = list(range(len(sequences)))
        shared = [0] * len(sequences)
    first_targets = _target_bounds(sequences)
    path = np.zeros_like(counting)  # Where each token of the current sequence is in the shard.
    end = 0
    for number, kept, kept_by_next in zip(order, shared, [*shared[1:], 0], strict=True):
        sequence = sequences[number]
        length = len(sequence.ids)
        own = slice(end, end + length - kept)  # The slots of the tokens that it does not share.
        end = own.stop
        path[kept:length] = counting[own]
        shard.parents[own] = counting[own] - 1
        shard.parents[own][:1] = path[kept - 1] if kept else -1
        shard.token_ids[own] = sequence.ids[kept:]
        positions = counting if sequence.positions is None else sequence.positions
        shard.positions[own] = positions[kept:length]
        if sequence.token_types is not None:
            shard.token_types[own] = sequence.token_types[kept:]
        shard.subtree_ends[path[kept_by_next:length]] = end
        targets = slice(first_targets[number], first_targets[number + 1])
        shard.target_indices[targets] = path[sequence.read_at]
        shard.target_labels[targets] = sequence.labels
        shard.target_sequences[targets] = number
    shard.target_mask[: first_targets[-1]] = True
    return [(kept, len(sequences[number].ids)) for number, kept in zip(order, shared, strict=True)]

"""Decides which sequences share a shard, and which shards a microbatch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.prefixes import depth_first
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, most_sequences

_PARCELS_AT_A_TIME = 1024  # Choosing among all at once would be quadratic.
_CALL_COST = 1 / 8  # Of the usual size: every call moves the weights, however few its tokens.
_SHARING_STEP = 8  # A few more tokens in common do not outweigh a better fit.


class Parcel(NamedTuple):
    """Sequences that go into one shard."""

    indices: Sequence[int]
    prefix: np.ndarray  # What all of them begin with.
    tokens: int  # Distinct ones.
    targets: int
    spacing: int

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], indices: Sequence[int], shape: BatchShape) -> "Parcel":
        ids, shares = [sequences[index].ids for index in indices], shape.shares_prefixes
        shared = depth_first(ids)[1][1:] if shares and len(ids) > 1 else []
        prefix = ids[0][: min(shared, default=len(ids[0])) if shares else 0]
        targets = sum(len(sequences[index].read_at) for index in indices)
        return cls(indices, prefix, sum(map(len, ids)) - sum(shared), targets, shape.spacing)

    @property
    def slots(self) -> int:
        return max(self.tokens, self.targets, _room_for(len(self.indices), self.spacing))


class Shard(NamedTuple):
    parcels: list[Parcel]
    slots: int  # At most so many are used.


class Bin(NamedTuple):
    """One microbatch."""

    size: int
    shards: list[Shard]


def assign(
    sequences: Sequence[TokenSequence], groups: Sequence[Sequence[int]], shape: BatchShape, together: bool
) -> list[Bin]:
    """Groups stay whole unless they are too large, or splitting them saves more than their repeated prompts cost."""

    def apart(parcel: Parcel) -> list[Parcel]:
        return [Parcel.of(sequences, [index], shape) for index in parcel.indices]

    whole = [Parcel.of(sequences, group, shape) for group in groups]
    size = shape.size_for(max([shape.tokens, *(parcel.slots for parcel in whole)]))
    parcels = [part for parcel in whole for part in ([parcel] if together or parcel.slots <= size else apart(parcel))]
    if too_large := [parcel.slots for parcel in parcels if parcel.slots > size]:
        raise ValueError(f"Sequences of {too_large} tokens do not fit {shape}.")
    bins = _bins(parcels, size, shape)
    used = sum(shard.slots for _, shards in bins for shard in shards)
    if together or all(len(p.indices) == 1 for p in parcels) or used > 0.95 * shape.shards * sum(b.size for b in bins):
        return bins
    split = _bins([part for parcel in parcels for part in apart(parcel)], size, shape)
    return min(bins, split, key=lambda bins: _cost(bins, shape))


def _cost(bins: list[Bin], shape: BatchShape) -> float:
    return sum(size + _CALL_COST * shape.tokens for size, _ in bins)


def _bins(parcels: list[Parcel], size: int, shape: BatchShape, tail: int = 2) -> list[Bin]:
    """The emptiest shards come last. Up to `tail` microbatches there are spread over a smaller size, if that pays."""
    shards = sorted(_shards(parcels, size), key=lambda shard: -shard.slots)
    bins = [
        Bin(shape.size_for(shards[start].slots), shards[start : start + shape.shards])
        for start in range(0, len(shards), shape.shards)
    ]
    smaller = max((other for other in shape.sizes if other < size), default=0)
    choices = [bins]
    for kept in range(max(len(bins) - tail, 0), len(bins)):
        rest = [parcel for last in bins[kept:] for shard in last.shards for parcel in shard.parcels]
        if max(parcel.slots for parcel in rest) <= smaller:
            choices.append(bins[:kept] + _bins(rest, smaller, shape, 1))
    return min(choices, key=lambda bins: _cost(bins, shape))


def _shards(parcels: list[Parcel], size: int) -> list[Shard]:
    if len(parcels) > _PARCELS_AT_A_TIME:
        parcels = [parcels[index] for index in depth_first([parcel.prefix for parcel in parcels])[0]]
    shards: list[Shard] = []
    for start in range(0, len(parcels), _PARCELS_AT_A_TIME):
        left_over = shards.pop().parcels if shards else []
        shards += _fill(left_over + parcels[start : start + _PARCELS_AT_A_TIME], size)
    return shards


def _fill(parcels: list[Parcel], size: int) -> list[Shard]:
    """Fills one shard after another. Of what fits, it takes what shares the most with the shard, and the largest."""
    order, neighbours = depth_first([parcel.prefix for parcel in parcels])
    parcels, with_previous = [parcels[index] for index in order], np.array([*neighbours, 0])
    tokens, targets, prefixes, counts = np.array(
        [(p.tokens, p.targets, len(p.prefix), len(p.indices)) for p in parcels]
    ).T
    most = most_sequences(size, spacing := parcels[0].spacing)
    shards, waiting = [], np.ones(len(parcels), bool)
    while waiting.any():
        chosen, shared, used, read, count = [], np.zeros(len(parcels), int), 0, 0, 0
        while (fits := waiting & (tokens - shared <= size - used) & (targets <= size - read)).any():
            if spacing and not (fits := fits & (counts <= most - count)).any():
                break
            best = int(np.where(fits, shared // _SHARING_STEP * size + tokens, -1).argmax())
            chosen.append(parcels[best])
            waiting[best], used, read = False, used + tokens[best] - shared[best], read + targets[best]
            count += counts[best]
            if prefixes[best]:  # Two have in common the least that any neighbours between them have.
                before, after = shared[:best][::-1], shared[best + 1 :]
                np.maximum(before, np.minimum.accumulate(with_previous[best:0:-1]), out=before)
                np.maximum(after, np.minimum.accumulate(with_previous[best + 1 : -1]), out=after)
        shards.append(Shard(chosen, int(max(used, read, _room_for(count, spacing)))))
    return shards


def _room_for(sequences: int, spacing: int) -> int:
    """The least size of a line that may hold so many."""
    return sequences * spacing if sequences > most_sequences(0, spacing) else 0

"""Decides which sequences share a shard, and which shards a microbatch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.prefixes import depth_first
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, most_sequences

_ITEMS_AT_A_TIME = 1024  # Choosing among all at once would be quadratic.
_CALL_COST = 1 / 8  # Of the usual size: every call moves the weights, however few its tokens.
_SHARING_STEP = 8  # A few more tokens in common do not outweigh a better fit.


class Item(NamedTuple):
    """Sequences that go into one shard."""

    indices: Sequence[int]
    prefix: np.ndarray  # What all of them begin with.
    tokens: int  # A shared prefix counts once.
    targets: int
    spacing: int

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], indices: Sequence[int], shape: BatchShape) -> "Item":
        ids = [sequences[index].ids for index in indices]
        shared: list[int] = []  # How many tokens each has in common with the one before it.
        prefix = ids[0][:0]
        if shape.shares_prefixes:
            if len(ids) > 1:
                shared = depth_first(ids)[1][1:]
            prefix = ids[0][: min(shared, default=len(ids[0]))]
        targets = sum(len(sequences[index].read_at) for index in indices)
        return cls(indices, prefix, sum(map(len, ids)) - sum(shared), targets, shape.spacing)

    @property
    def slots(self) -> int:
        return max(self.tokens, self.targets, _room_for(len(self.indices), self.spacing))


class Shard(NamedTuple):
    items: list[Item]
    slots: int  # An upper bound on the slots that they use.


class Bin(NamedTuple):
    """One microbatch."""

    size: int
    shards: list[Shard]


def assign(
    sequences: Sequence[TokenSequence], groups: Sequence[Sequence[int]], shape: BatchShape, together: bool
) -> list[Bin]:
    """Groups stay whole unless they are too large, or splitting them saves more than their repeated prompts cost."""

    def apart(item: Item) -> list[Item]:
        return [Item.of(sequences, [index], shape) for index in item.indices]

    whole = [Item.of(sequences, group, shape) for group in groups]
    size = shape.size_for(max([shape.tokens, *(item.slots for item in whole)]))
    items: list[Item] = []
    for item in whole:
        if together or item.slots <= size:
            items.append(item)
        else:
            items += apart(item)
    too_large = [item.slots for item in items if item.slots > size]
    if too_large:
        raise ValueError(f"Sequences of {too_large} tokens do not fit {shape}.")
    bins = _bins(items, size, shape)
    used = sum(shard.slots for _, shards in bins for shard in shards)
    is_full = used > 0.95 * shape.shards * sum(size for size, _ in bins)
    if together or is_full or all(len(item.indices) == 1 for item in items):
        return bins
    split = _bins([part for item in items for part in apart(item)], size, shape)
    return min(bins, split, key=lambda bins: _cost(bins, shape))


def _cost(bins: list[Bin], shape: BatchShape) -> float:
    return sum(size + _CALL_COST * shape.tokens for size, _ in bins)


def _bins(items: list[Item], size: int, shape: BatchShape, tail: int = 2) -> list[Bin]:
    """Microbatches with the emptiest shards last. Up to `tail` of them are repacked smaller if that costs less."""
    shards = sorted(_shards(items, size), key=lambda shard: -shard.slots)
    bins = [
        Bin(shape.size_for(shards[start].slots), shards[start : start + shape.shards])
        for start in range(0, len(shards), shape.shards)
    ]
    smaller = max((other for other in shape.sizes if other < size), default=0)
    choices = [bins]
    for kept in range(max(len(bins) - tail, 0), len(bins)):
        rest = [item for last in bins[kept:] for shard in last.shards for item in shard.items]
        if max(item.slots for item in rest) <= smaller:
            choices.append(bins[:kept] + _bins(rest, smaller, shape, 1))
    return min(choices, key=lambda bins: _cost(bins, shape))


def _shards(items: list[Item], size: int) -> list[Shard]:
    if len(items) > _ITEMS_AT_A_TIME:
        items = [items[index] for index in depth_first([item.prefix for item in items])[0]]
    shards: list[Shard] = []
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        left_over = shards.pop().items if shards else []
        shards += _fill(left_over + items[start : start + _ITEMS_AT_A_TIME], size)
    return shards


def _fill(items: list[Item], size: int) -> list[Shard]:
    """Fills one shard after another. Of what fits, it takes what shares the most with the shard, and the largest."""
    order, neighbours = depth_first([item.prefix for item in items])
    items = [items[index] for index in order]
    with_previous = np.array([*neighbours, 0])
    tokens, targets, prefixes, counts = np.array(
        [(item.tokens, item.targets, len(item.prefix), len(item.indices)) for item in items]
    ).T
    spacing = items[0].spacing
    most = most_sequences(size, spacing)
    shards = []
    waiting = np.ones(len(items), bool)
    while waiting.any():
        chosen = []
        shared = np.zeros(len(items), int)  # How many tokens of each item the shard has already.
        used = read = count = 0  # The shard's tokens, targets and sequences.
        while True:
            fits = waiting & (tokens - shared <= size - used) & (targets <= size - read)
            if spacing:
                fits &= counts <= most - count
            if not fits.any():
                break
            best = int(np.where(fits, shared // _SHARING_STEP * size + tokens, -1).argmax())
            chosen.append(items[best])
            waiting[best] = False
            used += tokens[best] - shared[best]
            read += targets[best]
            count += counts[best]
            if prefixes[best]:  # Two items share as much as the least that neighbours between them share.
                before = shared[:best][::-1]
                after = shared[best + 1 :]
                np.maximum(before, np.minimum.accumulate(with_previous[best:0:-1]), out=before)
                np.maximum(after, np.minimum.accumulate(with_previous[best + 1 : -1]), out=after)
        shards.append(Shard(chosen, int(max(used, read, _room_for(count, spacing)))))
    return shards


def _room_for(sequences: int, spacing: int) -> int:
    """The least size of a shard that may hold this many sequences."""
    return sequences * spacing if sequences > most_sequences(0, spacing) else 0

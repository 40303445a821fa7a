"""Turns the sequences that arrive in each shard of slots into microbatches, and into the pages to fill from those."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.microbatches import Microbatch, PlacedMicrobatch
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, most_sequences
from jaxrlhf.rollout.jax.cache import Admission, NewPages
from jaxrlhf.rollout.jax.decoding import PAGES_AT_A_TIME
from jaxrlhf.rollout.jax.scheduler import Arrivals


class Prefill(NamedTuple):
    batch: Microbatch
    stores: list[Admission]  # For each call.


def plan_prefills(arrivals: list[Arrivals], shape: BatchShape, page: int) -> tuple[list[Prefill], np.ndarray]:
    """Also gives the spans of the tokens to compute. Each shard of slots packs its own sequences into its part of a
    microbatch, so that keys and values are computed near where they are kept."""
    part = dataclasses.replace(shape, shards=shape.shards // len(arrivals))
    packs = [
        pack([TokenSequence.reading(ids, len(ids) - 1) for ids in sequences], consecutive(len(sequences)), part)
        for sequences, *_ in arrivals
    ]
    prefills = []
    for number in range(max(len(packed.microbatches) for packed in packs)):
        parts = {shard: p.microbatches[number] for shard, p in enumerate(packs) if number < len(p.microbatches)}
        batch = shape.empty(max(placed.batch.size for placed in parts.values()))
        by_shard = [[np.zeros((0, 1 + page), int)] * len(arrivals[0].pages)] * len(arrivals)
        states = np.full((len(arrivals), len(arrivals[0].state_sources)), -1)
        for shard, placed in parts.items():
            states[shard] = _state_sources(placed, arrivals[shard], most_sequences(batch.size, shape.spacing))
            for whole, own in zip(batch, placed.batch, strict=True):
                whole[shard * part.shards : (shard + 1) * part.shards, : placed.batch.size] = own
            by_shard[shard] = list(_sources(placed, arrivals[shard], batch.size, page))
        by_pool = list(zip(*by_shard, strict=True))
        starts = range(0, max(len(rows) for pools in by_shard for rows in pools), PAGES_AT_A_TIME)
        stores = [Admission([_new_pages(pool, start) for pool in by_pool], states) for start in starts]
        prefills.append(Prefill(batch, stores))
    return prefills, np.concatenate([packed.spans for packed in packs])


def _sources(placed: PlacedMicrobatch, arrivals: Arrivals, size: int, page: int) -> Iterator[np.ndarray]:
    """For each pool, [new pages, 1 + page]: a page, and where its tokens are in the lines laid end to end."""
    batch, paths = placed.batch, []
    starts = np.full(len(arrivals.sequences), -1)  # Of each sequence's path, among all those laid end to end.
    lines, targets = np.nonzero(batch.target_mask)
    for line, last in zip(lines, batch.target_indices[lines, targets], strict=True):
        paths.append(line * size + np.flatnonzero(batch.subtree_ends[line, : last + 1] > last))
    starts[placed.grid_rows[lines, targets]] = np.cumsum([0, *map(len, paths)])[:-1]
    tokens = np.concatenate(paths)
    for pages, sequences, first_positions in arrivals.pages:
        here = starts[sequences] >= 0
        places = (starts[sequences] + first_positions)[here, None] + np.arange(page)  # Past its end, any will do.
        yield np.column_stack([pages[here], tokens.take(places, mode="clip")])


def _state_sources(placed: PlacedMicrobatch, arrivals: Arrivals, per_line: int) -> np.ndarray:
    places = np.full(len(arrivals.sequences) + 1, -1)  # The last is for the rows that have not just arrived.
    lines, targets = np.nonzero(placed.batch.target_mask)
    places[placed.grid_rows[lines, targets]] = lines * per_line + targets
    return places[arrivals.state_sources]


def _new_pages(by_shard: tuple[np.ndarray, ...], start: int) -> NewPages:
    parts = [rows[start : start + PAGES_AT_A_TIME] for rows in by_shard]
    padded = np.zeros((len(parts), PAGES_AT_A_TIME, parts[0].shape[1]), np.int32)
    for whole, rows in zip(padded, parts, strict=True):
        whole[: len(rows)] = rows
    return NewPages(np.array([len(rows) for rows in parts]), padded[..., 0], padded[..., 1:])

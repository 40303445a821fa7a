"""Counts how much of the sampler's work is of use."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxrlhf.engines.jax.cache import PoolShape, Rows, Tokens, reads_of
from jaxrlhf.engines.jax.decoding import Decoding, Slots
from jaxrlhf.kernels.paged.reads import Reads


@dataclass
class Usage:
    tokens: int = 0
    slot_steps: int = 0
    cache_seen: int = 0  # In tokens times layers. What a group shares counts once.
    cache_read: int = 0
    evictions: int = 0
    prefilled_tokens: int = 0

    def metrics(self, has_turns: bool) -> dict[str, float]:
        """With turns they depend on when tools return, and so go under `perf/`."""
        found = {
            "slot_use": self.tokens / self.slot_steps if self.tokens else 1.0,
            "cache_use": self.cache_seen / self.cache_read if self.cache_read else 1.0,
            "evictions": self.evictions,
            "prefilled_tokens": self.prefilled_tokens,
        }
        return {f"{'perf' if has_turns else 'sampler'}/{name}": value for name, value in found.items()}

    def add(self, decoding: Decoding, rows: Rows, slots: Slots, lengths: np.ndarray) -> None:
        """One call, in which each slot sampled so many tokens."""
        self.tokens += int(lengths.sum())
        self.slot_steps += int(lengths.max()) * lengths.size
        for pool, *both in reads_by_step(decoding, rows, slots, lengths):
            for reads in both:
                first, end = reads.page_range(decoding.cache.page)
                seen = np.maximum(reads.ends - reads.starts, 0).max(-1)  # A group's spans all end at one place.
                self.cache_seen += len(pool.layers) * int(seen.sum())
                self.cache_read += len(pool.layers) * int((end - first).sum()) * decoding.cache.page


def reads_by_step(
    decoding: Decoding, rows: Rows, slots: Slots, lengths: np.ndarray
) -> Iterator[tuple[PoolShape, Reads, Reads]]:
    """For each shard and pool, what a call read of own and of shared pages. The spans are [steps, tasks, readers]."""
    steps = np.arange(max(lengths.max(), 1), dtype=np.int32)  # Small numbers halve the time.
    rows = rows._replace(shared=rows.shared.astype(np.int32))
    positions = slots.position.astype(np.int32)

    def by_step(reads: Reads) -> Reads:
        return Reads(None, *(np.moveaxis(x.reshape(len(x), -1, len(steps)), -1, 0) for x in reads[1:]))

    for shard in range(len(lengths)):
        own_rows = jax.tree.map(operator.itemgetter(shard), rows)
        tokens = Tokens(None, positions[shard, :, None] + steps, steps < lengths[shard, :, None])
        for number, pool in enumerate(decoding.pools):
            own, shared = reads_of(decoding.cache, number, pool.window, own_rows, tokens)
            yield pool, by_step(own), by_step(shared)

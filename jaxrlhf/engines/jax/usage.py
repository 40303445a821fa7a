"""Counts the sampler's work for its metrics: how full the slots are, and how much of the cache is read in vain."""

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
    cache_seen: int = 0  # The tokens attended to, times layers. What a group shares counts once.
    cache_read: int = 0  # The same for the whole pages that were read.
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
        prefix = "perf" if has_turns else "sampler"
        return {f"{prefix}/{name}": value for name, value in found.items()}

    def add(self, decoding: Decoding, rows: Rows, slots: Slots, lengths: np.ndarray) -> None:
        """Counts one decoding call. `lengths` is how many tokens each slot sampled in it."""
        self.tokens += int(lengths.sum())
        self.slot_steps += int(lengths.max()) * lengths.size
        for pool, own, shared in reads_by_step(decoding, rows, slots, lengths):
            for reads in (own, shared):
                first, end = reads.page_range(decoding.cache_shape.page)
                seen = np.maximum(reads.ends - reads.starts, 0).max(-1)  # A group's spans all end at one place.
                self.cache_seen += len(pool.layers) * int(seen.sum())
                self.cache_read += len(pool.layers) * int((end - first).sum()) * decoding.cache_shape.page


def reads_by_step(
    decoding: Decoding, rows: Rows, slots: Slots, lengths: np.ndarray
) -> Iterator[tuple[PoolShape, Reads, Reads]]:
    """For each shard and pool, what a call read of own and of shared pages. The spans are [steps, tasks, readers]."""
    steps = np.arange(max(lengths.max(), 1), dtype=np.int32)  # This takes half as long in int32 as in int64.
    rows = rows._replace(shared=rows.shared.astype(np.int32))
    positions = slots.position.astype(np.int32)

    def steps_first(x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x.reshape(len(x), -1, len(steps)), -1, 0)

    def by_step(reads: Reads) -> Reads:
        return Reads(None, steps_first(reads.starts), steps_first(reads.ends))

    for shard in range(len(lengths)):
        own_rows = jax.tree.map(operator.itemgetter(shard), rows)
        tokens = Tokens(None, positions[shard, :, None] + steps, steps < lengths[shard, :, None])
        for number, pool in enumerate(decoding.pools):
            own, shared = reads_of(decoding.cache_shape, number, pool.window, own_rows, tokens)
            yield pool, by_step(own), by_step(shared)

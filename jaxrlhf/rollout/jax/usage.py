"""Counts how much of the sampler's work is of use."""

from dataclasses import dataclass

import numpy as np

from jaxrlhf.rollout.jax.cache import PageTable
from jaxrlhf.rollout.jax.decoding import Decoding, Slots
from jaxrlhf.rollout.jax.paged_attention import kernel_block, sweeps


@dataclass
class Usage:
    tokens: int = 0
    slot_steps: int = 0
    cache_seen: int = 0  # In tokens times layers. What a group shares counts once.
    cache_read: int = 0
    evictions: int = 0

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "sampler/slot_use": self.tokens / self.slot_steps if self.tokens else 1.0,
            "sampler/cache_use": self.cache_seen / self.cache_read if self.cache_read else 1.0,
            "sampler/evictions": self.evictions,
        }

    def add(self, decoding: Decoding, tables: list[PageTable], slots: Slots, lengths: np.ndarray) -> None:
        """One burst, in which each slot sampled so many tokens."""
        cache, steps = decoding.cache, int(lengths.max())
        self.tokens += int(lengths.sum())
        self.slot_steps += steps * lengths.size
        if decoding.rollout.has_turns:
            return
        active = np.arange(steps) < lengths[..., None]  # [shards, slots, steps]
        own = active * ((slots.position - slots.shared + 1)[..., None] + np.arange(steps))
        for kind, (pool, table) in enumerate(zip(decoding.pools, tables, strict=True)):
            window, pages = pool.window or cache.longest, np.arange(pool.pages)
            shards, shared = np.nonzero(pages >= pool.pages - table.shared_count[:, None])
            readers, first = table.readers[shards, shared], table.first_positions[shards, shared]
            oldest = np.where(active, slots.position[..., None] + np.arange(steps) + 1 - window, cache.longest)
            oldest = np.where(readers[..., None] >= 0, oldest[shards[:, None], readers], cache.longest).min(1)
            ends = np.minimum(first + cache.page, slots.shared[shards, readers.max(1)])
            seen = np.minimum(own, window).sum() + (ends[:, None] - np.maximum(oldest, first[:, None])).clip(0).sum()
            if block := cache.page * _kernel_block(decoding, kind, lengths.shape[1]):
                read = (-(-own // block) * block).sum()
            else:
                read = steps * cache.page * sum(sweep.turns.sum() * sweep.chunk for sweep in sweeps(cache, table))
            self.cache_seen += len(pool.layers) * int(seen)
            self.cache_read += len(pool.layers) * int(read)


def _kernel_block(decoding: Decoding, kind: int, slots: int) -> int:
    keys, window = decoding.abstract_cache().pools[kind].keys, decoding.pools[kind].window
    *_, kv_heads, _, head_dim = keys.sharding.shard_shape(keys.shape)
    return kernel_block(decoding.cache, window, slots, (kv_heads, head_dim), decoding.network.compute.platform)

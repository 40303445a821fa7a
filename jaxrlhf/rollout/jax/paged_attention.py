"""One decoding step's attention over the paged cache, on one device."""

import contextlib
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.models.blockwise import HIDDEN
from jaxrlhf.models.layers import contract, softcap
from jaxrlhf.models.patterns import Pattern
from jaxrlhf.rollout.jax.cache import CacheShape, PageTable, Pool
from jaxrlhf.runtime.platform import Platform

OWN_LOOP, SHARED_LOOP = "own_pages", "shared_pages"  # Their names in profiles and in compiled programs.
_TPU_LANES = 128
_MOST_SCALARS = 1 << 16  # The TPU kernel keeps all page numbers in scalar memory.


class Readers(NamedTuple):
    """Each [slots]."""

    active: jax.Array
    position: jax.Array  # Of the token that is decoded.
    shared: jax.Array  # How many of its first tokens are in shared pages.


class _Softmax(NamedTuple):
    """Over the keys so far, each [slots, kv_heads, heads of a group, ...]."""

    peak: jax.Array
    total: jax.Array
    output: jax.Array


def kernel_block(shape: CacheShape, window: int | None, slots: int, heads: tuple[int, int], platform: Platform) -> int:
    """The pages that the TPU kernel reads at a time, or 0 where it does not apply. `heads` is (kv_heads, head_dim).

    It has no window, and would read a shared page again for each of its readers.
    """
    applies = platform.name == "tpu" and window is None and shape.readers == 1 and heads[1] % _TPU_LANES == 0
    is_small = slots * heads[0] * shape.pages_for(shape.longest) <= _MOST_SCALARS
    return max(_TPU_LANES // shape.page, 1) if applies and is_small else 0


@dataclass(frozen=True)
class PagedAttention:
    shape: CacheShape
    pattern: Pattern
    layer: int  # Its place in the pool.
    platform: Platform

    def __call__(
        self, pool: Pool, table: PageTable, slots: Readers, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[Pool, jax.Array]:
        """Writes each slot's key and value, and gives the heads' outputs. All are [slots, heads, head_dim]."""
        count, kv_heads, head_dim = key.shape
        number, offset = jnp.divmod(slots.position - slots.shared, self.shape.page)
        page = jnp.take_along_axis(table.own_pages, number[:, None], axis=1, mode="clip")
        place = (
            self.layer,
            jnp.where(slots.active[:, None], page, len(table.readers)),
            jnp.arange(kv_heads),
            offset[:, None],
        )
        pool = Pool(*(array.at[place].set(new, mode="drop") for array, new in zip(pool, (key, value), strict=True)))
        grouped = query.reshape(count, kv_heads, -1, head_dim)
        if block := kernel_block(self.shape, self.pattern.window, count, (kv_heads, head_dim), self.platform):
            return pool, self._by_kernel(pool, table, slots, grouped, block).reshape(query.shape)
        zero = jnp.zeros((*grouped.shape[:-1], 1))
        state = _Softmax(zero + HIDDEN, zero, jnp.zeros(grouped.shape))
        for shared in (False, True) if self.shape.readers > 1 else (False,):
            pages, chunk = (
                (table.shared_count, self.shape.shared_chunk) if shared else (table.own_count, self.shape.own_chunk)
            )
            add = functools.partial(self._add_chunk, pool, table, slots, grouped, shared)
            with jax.named_scope(SHARED_LOOP if shared else OWN_LOOP):
                state = jax.lax.fori_loop(0, (pages + chunk - 1) // chunk, add, state)
        return pool, (state.output / jnp.maximum(state.total, 1)).astype(query.dtype).reshape(query.shape)

    def _add_chunk(
        self,
        pool: Pool,
        table: PageTable,
        slots: Readers,
        query: jax.Array,
        shared: bool,
        turn: jax.Array,
        state: _Softmax,
    ) -> _Softmax:
        """The queries go to the pages, so each page is read once, however many sequences share it."""
        shape, pages = self.shape, len(table.readers)
        chunk = shape.shared_chunk if shared else shape.own_chunk
        start = jnp.clip(pages - (turn + 1) * chunk if shared else turn * chunk, 0, pages - chunk)
        from_the_end = pages - 1 - start - jnp.arange(chunk) if shared else start + jnp.arange(chunk)
        keys, values = (
            jax.lax.dynamic_slice(array, (self.layer, start, 0, 0, 0), (1, chunk, *array.shape[2:]))[0]
            for array in pool
        )
        readers, first = (jax.lax.dynamic_slice_in_dim(x, start, chunk) for x in (table.readers, table.first_positions))
        is_live = (turn * chunk <= from_the_end) & (from_the_end < (table.shared_count if shared else table.own_count))
        readers = jnp.where(is_live[:, None], readers if shared else readers[:, :1], -1)  # [pages, readers]

        positions, own = first[:, None, None] + jnp.arange(shape.page), slots.position[readers][..., None]
        seen = (readers >= 0)[..., None] & (
            positions < slots.shared[readers][..., None] if shared else positions <= own
        )
        if self.pattern.window:
            seen &= own - positions < self.pattern.window
        scores = softcap(contract("prhgd,phtd->phrgt", query[readers], keys, jnp.float32), self.pattern.softcap)
        scores = jnp.where(seen[:, None, :, None], scores, HIDDEN)

        # Products and not scatters take the pages' results to their slots: on a GPU, those add in no fixed order.
        belongs = readers == jnp.arange(len(query))[:, None, None]  # [slots, pages, readers]
        peaks = jnp.where(belongs[:, :, None, :, None], scores.max(-1), HIDDEN).max((1, 3))
        peak = jnp.maximum(state.peak, peaks[..., None])
        weights = jnp.where(seen[:, None, :, None], jnp.exp(scores - peak[readers].swapaxes(1, 2)), 0)
        outputs = contract("phrgt,phtd->phrgd", weights.astype(values.dtype), values, jnp.float32)
        total, output = (
            jnp.exp(state.peak - peak) * old + contract("spr,phrgd->shgd", belongs.astype(jnp.float32), new)
            for old, new in ((state.total, weights.sum(-1, keepdims=True)), (state.output, outputs))
        )
        return _Softmax(peak, total, output)

    def _by_kernel(self, pool: Pool, table: PageTable, slots: Readers, query: jax.Array, block: int) -> jax.Array:
        """It wants the heads as the pool's first axis, so each head of each slot passes as a sequence of its own."""
        from jax.experimental.pallas import tpu
        from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

        kv_heads, own = query.shape[1], table.own_pages
        own = jnp.pad(own, ((0, 0), (0, -own.shape[1] % block)))
        pages = (self.layer * len(table.readers) + own[:, None]) * kv_heads + jnp.arange(kv_heads)[:, None]
        with tpu.force_tpu_interpret_mode() if self.platform.interprets_pallas else contextlib.nullcontext():
            output = paged_attention(
                query.reshape(-1, *query.shape[2:]),
                *(array.reshape(1, -1, *array.shape[3:]) for array in pool),
                jnp.repeat(jnp.where(slots.active, slots.position + 1, 0), kv_heads),
                pages.reshape(-1, own.shape[1]),
                attn_logits_soft_cap=self.pattern.softcap,
                pages_per_compute_block=block,
            )
        return jnp.where(slots.active[:, None, None, None], output.reshape(query.shape), 0)

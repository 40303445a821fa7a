"""One decoding step's attention over the paged cache, on one device."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.models.layers import contract, softcap
from jaxrlhf.models.mixers.blockwise import HIDDEN
from jaxrlhf.models.mixers.mixing import Heads
from jaxrlhf.models.mixers.patterns import Pattern
from jaxrlhf.rollout.jax.cache import CacheShape, PageTable, Pool
from jaxrlhf.runtime.platform import Platform

# Their names in profiles and in compiled programs.
BULK_LOOP, OWN_LOOP, SHARED_LOOP = PAGE_LOOPS = "bulk_pages", "own_pages", "shared_pages"
_TPU_LANES = 128
_MOST_SCALARS = 1 << 16  # The TPU kernel keeps all page numbers in scalar memory.


class Readers(NamedTuple):
    """Each [slots]."""

    active: jax.Array
    position: jax.Array  # Of the token that is decoded.
    shared: jax.Array  # How many of its first tokens are in shared pages.


class Softmax(NamedTuple):
    """Over the keys so far, each [slots, kv_heads, heads of a group, ...]."""

    peak: jax.Array
    total: jax.Array
    output: jax.Array

    @classmethod
    def empty(cls, query: jax.Array) -> "Softmax":
        zero = jnp.zeros((*query.shape[:-1], 1))
        return cls(zero + HIDDEN, zero, jnp.zeros(query.shape))

    def result(self, heads: Heads) -> jax.Array:
        total = jnp.maximum(self.total, 1)
        if heads.sinks is not None:
            total += jnp.exp(heads.sinks.reshape(total.shape) - self.peak)
        return (self.output / total).astype(heads.query.dtype).reshape(heads.query.shape)


class Sweep(NamedTuple):
    """A loop over pages, from one end of the pool."""

    name: str
    chunk: int
    done: Any  # The pages before it.
    turns: Any


def sweeps(shape: CacheShape, table: PageTable) -> list[Sweep]:
    """Each turn has a fixed cost, so most own pages go in large chunks. Works on the host's tables too."""
    found, done = [], 0
    if bulk := shape.bulk_chunk:
        turns = (table.own_count + shape.own_chunk - 1) // bulk
        found, done = [Sweep(BULK_LOOP, bulk, 0, turns)], turns * bulk
    found.append(Sweep(OWN_LOOP, shape.own_chunk, done, -((done - table.own_count) // shape.own_chunk)))
    shared = Sweep(SHARED_LOOP, shape.shared_chunk, 0, -(-table.shared_count // shape.shared_chunk))
    return [*found, shared] if shape.readers > 1 else found


def kernel_block(shape: CacheShape, window: int | None, slots: int, heads: tuple[int, int], platform: Platform) -> int:
    """The pages that the TPU kernel reads at a time, or 0 where it does not apply. `heads` is (kv_heads, head_dim).

    It has no window, and would read a shared page again for each of its readers.
    """
    applies = platform.name == "tpu" and window is None and shape.readers == 1 and heads[1] % _TPU_LANES == 0
    is_small = slots * heads[0] * shape.pages_for(shape.longest) <= _MOST_SCALARS
    return max(_TPU_LANES // shape.page, 1) if applies and is_small else 0


def write_keys(pool: Pool, layer: int, own_pages: jax.Array, slots: Readers, heads: Heads) -> Pool:
    """Each row of `own_pages` serves as many consecutive slots."""
    if heads.key is None:
        return pool
    _, pages, kv_heads, page_tokens, _ = pool.keys.shape
    number, offset = jnp.divmod(slots.position - slots.shared, page_tokens)
    page = jnp.take_along_axis(own_pages, number.reshape(len(own_pages), -1), axis=1, mode="clip").reshape(-1, 1)
    place = layer, jnp.where(slots.active[:, None], page, pages), jnp.arange(kv_heads), offset[:, None]
    return Pool(*(array.at[place].set(part, mode="drop") for array, part in zip(pool, heads[1:3], strict=True)))


def products(queries: jax.Array, keys: jax.Array, platform: Platform) -> jax.Array:
    """[batch, queries, keys], from two arrays [batch, ..., head_dim]."""
    if not platform.arranges_products:
        return contract("bqd,btd->bqt", queries, keys, jnp.float32)
    # As in `project`, or every page would be repacked.
    turned = jax.lax.optimization_barrier(queries.swapaxes(1, 2))
    return jax.lax.optimization_barrier(contract("btd,bdq->btq", keys, turned, jnp.float32)).swapaxes(1, 2)


@dataclass(frozen=True)
class PagedAttention:
    shape: CacheShape
    pattern: Pattern
    layer: int  # Its place in the pool.
    platform: Platform

    def __call__(self, pool: Pool, table: PageTable, slots: Readers, heads: Heads) -> tuple[Pool, jax.Array]:
        """Writes each slot's key and value, and gives the heads' outputs. All are [slots, heads, head_dim]."""
        count, (_, _, kv_heads, _, head_dim) = len(heads.query), pool.keys.shape
        heads = jax.lax.optimization_barrier(heads)  # Or each reader would redo a part.
        pool = write_keys(pool, self.layer, table.own_pages, slots, heads)
        grouped = heads.query.reshape(count, kv_heads, -1, head_dim)
        block = kernel_block(self.shape, self.pattern.window, count, (kv_heads, head_dim), self.platform)
        if block and heads.sinks is None:
            return pool, self._by_kernel(pool, table, slots, grouped, block).reshape(heads.query.shape)
        state = Softmax.empty(grouped)
        for sweep in sweeps(self.shape, table):
            with jax.named_scope(sweep.name):
                add = functools.partial(self._add_chunk, pool, table, slots, grouped, sweep)
                state = jax.lax.fori_loop(0, sweep.turns, add, state)
        return pool, state.result(heads)

    def _add_chunk(
        self,
        pool: Pool,
        table: PageTable,
        slots: Readers,
        query: jax.Array,
        sweep: Sweep,
        turn: jax.Array,
        state: Softmax,
    ) -> Softmax:
        """The queries go to the pages, so each page is read once, however many sequences share it."""
        shape, pages, chunk, shared = self.shape, len(table.readers), sweep.chunk, sweep.name == SHARED_LOOP
        done = sweep.done + turn * chunk
        start = jnp.clip(pages - done - chunk if shared else done, 0, pages - chunk)
        from_the_end = pages - 1 - start - jnp.arange(chunk) if shared else start + jnp.arange(chunk)
        kv_heads = pool.keys.shape[2]
        # With pages and heads as one axis, no compiler has a reason to transpose the pool.
        merged = (array.reshape(-1, *array.shape[3:]) for array in pool)
        keys, values = (
            jax.lax.dynamic_slice_in_dim(x, (self.layer * pages + start) * kv_heads, chunk * kv_heads) for x in merged
        )
        readers, first = (jax.lax.dynamic_slice_in_dim(x, start, chunk) for x in (table.readers, table.first_positions))
        is_live = (done <= from_the_end) & (from_the_end < (table.shared_count if shared else table.own_count))
        readers = jnp.where(is_live[:, None], readers if shared else readers[:, :1], -1)  # [pages, readers]

        positions, own = first[:, None, None] + jnp.arange(shape.page), slots.position[readers][..., None]
        seen = (readers >= 0)[..., None] & (
            positions < slots.shared[readers][..., None] if shared else positions <= own
        )
        if self.pattern.window:
            seen &= own - positions < self.pattern.window
        queries, seen = query[readers].swapaxes(1, 2), seen[:, None, :, None]  # [pages, kv_heads, readers, group, ...]
        scores = products(queries.reshape(len(keys), -1, keys.shape[-1]), keys, self.platform)
        scores = jnp.where(seen, softcap(scores.reshape(*queries.shape[:-1], -1), self.pattern.softcap), HIDDEN)

        # Masks and products take the pages' results to their slots, as a GPU's scatter adds in no fixed order.
        is_reader = readers == jnp.arange(len(query))[:, None, None]  # [slots, pages, readers]
        belongs = is_reader[:, :, None, :, None]
        peak = jnp.maximum(state.peak, jnp.where(belongs, scores.max(-1), HIDDEN).max((1, 3))[..., None])
        weights = jnp.where(seen, jnp.exp(scores - peak[readers].swapaxes(1, 2)), 0)
        total = jnp.where(belongs, weights.sum(-1), 0).sum((1, 3))[..., None]
        outputs = contract(
            "bqt,btd->bqd", weights.astype(values.dtype).reshape(len(keys), -1, shape.page), values, jnp.float32
        )
        output = contract("spr,phrgd->shgd", is_reader.astype(jnp.float32), outputs.reshape(queries.shape))
        decay = jnp.exp(state.peak - peak)
        return Softmax(peak, decay * state.total + total, decay * state.output + output)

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

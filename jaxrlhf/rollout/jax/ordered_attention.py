"""Attention over the paged cache for episodes of several turns, on one device.

Each sequence goes through its own pages in order. So its result is the same to the last bit wherever its pages lie and
whatever decodes beside it, both of which depend on when tools return. The price is that all go on as long as the
longest does.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxrlhf.models.layers import contract, softcap
from jaxrlhf.models.mixers.blockwise import HIDDEN
from jaxrlhf.models.mixers.mixing import Heads
from jaxrlhf.models.mixers.patterns import Pattern
from jaxrlhf.rollout.jax.cache import CacheShape, PageLists, Pool
from jaxrlhf.rollout.jax.paged_attention import OWN_LOOP, SHARED_LOOP, Readers, Softmax, products, write_keys
from jaxrlhf.runtime.platform import Platform


@dataclass(frozen=True)
class OrderedAttention:
    shape: CacheShape
    pattern: Pattern
    layer: int  # Its place in the pool.
    platform: Platform

    def __call__(self, pool: Pool, lists: PageLists, tokens: Readers, heads: Heads) -> tuple[Pool, jax.Array]:
        """As `PagedAttention`, but each row of the lists may have several consecutive tokens."""
        heads = jax.lax.optimization_barrier(heads)
        pool = write_keys(pool, self.layer, lists.own_pages, tokens, heads)
        rows, query, (_, _, kv_heads, _, head_dim) = len(lists.own_pages), heads.query, pool.keys.shape
        active, position, shared = (array.reshape(rows, -1) for array in tokens)
        queries = query.reshape(*active.shape, kv_heads, -1, head_dim)  # [rows, tokens, kv_heads, group, head_dim]
        state = Softmax.empty(queries)
        if self.shape.readers > 1:  # A prompt's readers go through its pages together.

            def by_prompt(array: jax.Array) -> jax.Array:
                return array[lists.readers].reshape(len(lists.readers), -1, *array.shape[2:])

            ends = by_prompt(jnp.where(active, shared, 0)) * (lists.readers >= 0).repeat(active.shape[1], axis=1)
            together = by_prompt(queries)
            with jax.named_scope(SHARED_LOOP):
                found = self._sweep(
                    pool, lists.shared_pages, together, by_prompt(position), ends, Softmax.empty(together)
                )
            shares = (lists.places >= 0).reshape(rows, 1, 1, 1, 1)
            state = jax.tree.map(
                lambda a, b: jnp.where(shares, a.reshape(-1, *b.shape[1:])[lists.places], b), found, state
            )
        with jax.named_scope(OWN_LOOP):
            own = position - shared
            state = self._sweep(pool, lists.own_pages, queries, own, jnp.where(active, own + 1, 0), state)
        return pool, state.result(heads)

    def _sweep(
        self, pool: Pool, pages: jax.Array, queries: jax.Array, position: jax.Array, end: jax.Array, state: Softmax
    ) -> Softmax:
        """Each token sees its row's pages up to `end`. That and `position` are [rows, tokens], and count from there."""
        page, (_, pool_pages, _, _, head_dim) = self.shape.page, pool.keys.shape
        oldest = jnp.maximum(position + 1 - (self.pattern.window or self.shape.longest + 1), 0)
        first = jnp.where(oldest < end, oldest, self.shape.longest).min(1) // page
        queries = queries.swapaxes(1, 2)  # [rows, kv_heads, tokens, group, head_dim], as is the state in the loop.

        def add_page(turn: jax.Array, state: Softmax) -> Softmax:
            """One that a token does not see leaves its state exactly as it is."""
            number = (first + turn)[:, None]
            chosen = self.layer * pool_pages + jnp.take_along_axis(pages, number, axis=1, mode="clip")[:, 0]
            merged = (array.reshape(-1, *array.shape[2:]) for array in pool)
            keys, values = (x.at[chosen].get(mode="promise_in_bounds").reshape(-1, page, head_dim) for x in merged)
            places = (number * page + jnp.arange(page))[:, None]
            seen = ((oldest[..., None] <= places) & (places < end[..., None]))[:, None, :, None]
            scores = products(queries.reshape(len(keys), -1, head_dim), keys, self.platform)
            scores = jnp.where(seen, softcap(scores.reshape(*queries.shape[:-1], page), self.pattern.softcap), HIDDEN)
            peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.where(seen, jnp.exp(scores - peak), 0), jnp.exp(state.peak - peak)
            flat = weights.astype(values.dtype).reshape(len(keys), -1, page)
            output = contract("bqt,btd->bqd", flat, values, jnp.float32).reshape(queries.shape)
            return Softmax(peak, decay * state.total + weights.sum(-1, keepdims=True), decay * state.output + output)

        turns = (self.shape.pages_for(end.max(1)) - first).max()
        state = jax.lax.fori_loop(0, turns, add_page, jax.tree.map(lambda x: x.swapaxes(1, 2), state))
        return jax.tree.map(lambda x: x.swapaxes(1, 2), state)

"""The reference: a few tasks at a time go through their pages side by side."""

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.paged.reads import Partials, Reads
from jaxrlhf.kernels.products import contract, padded
from jaxrlhf.kernels.softmax import HIDDEN, RunningSoftmax, softcap
from jaxrlhf.runtime.platform import Platform

PAGE_LOOP = "page_turns"  # Its name in profiles and in compiled programs.


def attend(queries: jax.Array, pool: jax.Array, reads: Reads, cap: float | None, platform: Platform) -> Partials:
    """`queries` is [tasks, kv_heads, rows, head_dim]."""
    tasks, *_, head_dim = queries.shape
    page = pool.shape[2]
    width = min(platform.paged_tasks, tasks)

    def of_batch(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = queries[chosen]
        own_reads = jax.tree.map(lambda x: x[chosen], reads)
        starts, ends = (x[:, None, :, None] for x in (own_reads.starts, own_reads.ends))

        def add_page(turn: jax.Array, state: RunningSoftmax) -> RunningSoftmax:
            numbers = (first[chosen] + turn)[:, None]
            pages = jnp.take_along_axis(own_reads.pages, numbers, axis=1, mode="clip")[:, 0]
            keys, values = (_half(pool, pages, start, head_dim) for start in (0, pool.shape[-1] - head_dim))
            places = (numbers * page + jnp.arange(page))[:, None, None]

            def add_values(output: jax.Array, weights: jax.Array) -> jax.Array:
                return output + contract("thqk,thkd->thqd", weights.astype(values.dtype), values, jnp.float32)

            scores = softcap(_scores(own, keys, platform), cap)
            return state.including(scores, (starts <= places) & (places < ends), add_values)

        zero = jnp.zeros(own.shape[:-1])
        with jax.named_scope(PAGE_LOOP):
            start = RunningSoftmax(zero + HIDDEN, zero, jnp.zeros(own.shape))
            output, log_total = jax.lax.fori_loop(0, counts[chosen].max(), add_page, start).result()
        return output.astype(queries.dtype), log_total

    first, end = reads.page_range(page)
    counts = end - first
    order = jnp.argsort(counts, descending=True)  # So that the tasks of a batch are about equally long.
    found = jax.lax.map(of_batch, padded(order, 0, width).reshape(-1, width))
    return Partials(*(jax.lax.collapse(x, 0, 2)[jnp.argsort(order)][None] for x in found))


def _half(pool: jax.Array, pages: jax.Array, start: int, size: int) -> jax.Array:
    """Those pages' keys, or their values. Slicing the pool first would copy it."""
    sizes = (1, *pool.shape[1:3], size)
    return jax.vmap(lambda page: jax.lax.dynamic_slice(pool, (page, 0, 0, start), sizes)[0])(pages)


def _scores(queries: jax.Array, keys: jax.Array, platform: Platform) -> jax.Array:
    if not platform.arranges_products:
        return contract("thqd,thkd->thqk", queries, keys, jnp.float32)
    # As in `project`. Without the barriers, every page would be repacked.
    transposed = jax.lax.optimization_barrier(queries.mT)
    return jax.lax.optimization_barrier(contract("thkd,thdq->thkq", keys, transposed, jnp.float32)).mT

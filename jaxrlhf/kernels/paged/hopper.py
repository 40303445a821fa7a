"""Paged attention on Hopper GPUs. A block of threads takes one key head of one task, or a share of its pages."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxrlhf.kernels import mosaic_gpu as gpu
from jaxrlhf.kernels.paged.reads import PAGED_ATTENTION, Partials, Reads
from jaxrlhf.kernels.products import padded
from jaxrlhf.kernels.softmax import HIDDEN, softcap
from jaxrlhf.runtime.platform import Platform

_BLOCKS_WANTED = 4 * 132  # Enough for each multiprocessor to have several.
_MOST_SPLITS = 16
_PAGES_IN_A_SPLIT = 8


def attend(queries: jax.Array, pool: jax.Array, reads: Reads, cap: float | None, platform: Platform) -> Partials:
    """`queries` is [tasks, kv_heads, rows, head_dim]."""
    tasks, kv_heads, rows, head_dim = queries.shape
    page = pool.shape[2]
    # The tensor cores take 64 rows in any case, but only these are read and written.
    height = min(8 * math.ceil(rows / 8), gpu.ROWS)
    blocks = math.ceil(rows / height)
    splits = split_count(tasks * kv_heads * blocks, reads.pages.shape[1])

    def kernel(*refs: Any) -> None:
        query_ref, pool_ref, pages_ref, first_ref, end_ref, starts_ref, ends_ref, output_ref, log_total_ref = refs
        task, split, block, head = map(jax.lax.axis_index, ("task", "split", "block", "head"))
        moved = pl.ds(block * height, height)
        all_rows = pl.ds(block * gpu.ROWS, gpu.ROWS)
        # A split takes the pages whose number modulo `splits` is its own, so its share depends on no other row.
        first = first_ref[task] + jax.lax.rem(split + splits - jax.lax.rem(first_ref[task], splits), splits)
        steps = jax.lax.div(end_ref[task] - first + splits - 1, splits)

        def sources(step: Any) -> list[Any]:
            own = pool_ref.at[pages_ref[task, first + step * splits], head]
            return [own.at[:, pl.ds(0, head_dim)], own.at[:, pl.ds(pool.shape[-1] - head_dim, head_dim)]]

        def with_tile(query: Any) -> None:
            gpu.fetch((query_ref.at[task, head, moved], query.at[pl.ds(0, height)]))
            starts, ends = (gpu.load_vector(ref.at[task, all_rows], 0) for ref in (starts_ref, ends_ref))

            def add_page(step: jax.Array, state: Any, keys: Any, values: Any) -> Any:
                scores = softcap(gpu.product(query, keys), cap)
                places = (first + step * splits) * page + gpu.indices(scores, 1)
                seen = (gpu.spread(starts, scores, 0) <= places) & (places < gpu.spread(ends, scores, 0))
                return state.including(scores, seen, lambda output, weights: gpu.add_product(output, weights, values))

            stages = 4 if head_dim <= 64 else 2
            state = gpu.pipeline(steps, stages, sources, add_page, gpu.start_softmax(head_dim, HIDDEN, 0))
            output, log_total = state.result()
            log_total_ref[split, task, head, all_rows] = log_total
            gpu.store(output, output_ref.at[split, task, head, moved])

        @pl.when(steps > 0)
        def read_pages() -> None:
            pl.run_scoped(with_tile, gpu.tile((gpu.ROWS, head_dim), queries.dtype))

        @pl.when(steps <= 0)
        def see_nothing() -> None:
            log_total_ref[split, task, head, all_rows] = gpu.start_softmax(head_dim, HIDDEN, 0).peak

    outputs = (
        jax.ShapeDtypeStruct((splits, tasks, kv_heads, blocks * height, head_dim), queries.dtype),
        jax.ShapeDtypeStruct((splits, tasks, kv_heads, blocks * gpu.ROWS), jnp.float32),
    )
    spans = (padded(x, 1, gpu.ROWS) for x in (reads.starts, reads.ends))
    inputs = padded(queries, 2, height), pool, reads.pages, *reads.page_range(page), *spans
    grid = {"task": tasks, "split": splits, "block": blocks, "head": kv_heads}
    found = gpu.launch(PAGED_ATTENTION, kernel, grid, outputs, *inputs)
    return Partials(*(x[:, :, :, :rows] for x in found))


def split_count(blocks: int, most_pages: int) -> int:
    """Few blocks would leave most of the GPU idle, so long sequences are then split (Dao et al., 2023)."""
    return max(min(_BLOCKS_WANTED // blocks, most_pages // _PAGES_IN_A_SPLIT, _MOST_SPLITS), 1)

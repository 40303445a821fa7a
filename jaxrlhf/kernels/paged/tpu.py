"""Paged attention on TPUs. Each core takes its tasks in turn, and fetches a block of pages while it uses the last."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxrlhf.kernels.paged.reads import PAGED_ATTENTION, Partials, Reads
from jaxrlhf.kernels.products import padded
from jaxrlhf.kernels.softmax import HIDDEN, RunningSoftmax, softcap
from jaxrlhf.runtime.platform import Platform

_CORES = 2  # A chip with one core runs both shares.
_LANES = 128
_SUBLANES = 16
_BLOCK_BYTES = 2 << 20
_MOST_BLOCK_PAGES = 8
_ROW_BYTES = 5 << 20  # With two blocks of pages, well within the 16 MiB that a kernel may use.
_MOST_ROWS = 256
_FEW_TASKS = 8


def attend(queries: jax.Array, pool: jax.Array, reads: Reads, cap: float | None, platform: Platform) -> Partials:
    """`queries` is [tasks, kv_heads, rows, head_dim]. A task with too many rows for a core becomes several."""
    tasks, kv_heads, rows, head_dim = queries.shape
    row_bytes = kv_heads * (16 * _LANES + 12 * max(head_dim, _LANES))  # Sums, and two each of queries and results.
    rows_that_fit = max(_ROW_BYTES // row_bytes // _SUBLANES, 1) * _SUBLANES
    height = min(rows_that_fit, _MOST_ROWS, rows)
    parts = math.ceil(rows / height)
    by_part = padded(queries, 2, height).reshape(tasks, kv_heads, parts, height, head_dim).swapaxes(1, 2)
    spans = (padded(x, 1, height).reshape(-1, height) for x in (reads.starts, reads.ends))
    found = _attend(jax.lax.collapse(by_part, 0, 2), pool, Reads(reads.pages.repeat(parts, 0), *spans), cap, platform)
    by_task = (x.reshape(len(x), tasks, parts, *x.shape[2:]).swapaxes(2, 3) for x in found)
    return Partials(*(jax.lax.collapse(x, 3, 5)[:, :, :, :rows] for x in by_task))


def _attend(queries: jax.Array, pool: jax.Array, reads: Reads, cap: float | None, platform: Platform) -> Partials:
    tasks, _, rows, head_dim = queries.shape
    _, kv_heads, page, _ = pool.shape
    page_bytes = pool.size // len(pool) * pool.dtype.itemsize
    block_pages = max(min(_BLOCK_BYTES // page_bytes, _MOST_BLOCK_PAGES), 1)
    # Few tasks would not keep both cores busy, so each core then takes every second block of every task.
    splits = _CORES if tasks <= _FEW_TASKS else 1
    shares = _CORES // splits
    # Half a vector cannot be sliced off. So a narrow query gets zeros against the value, and its output two halves.
    width = head_dim if head_dim % _LANES == 0 else 2 * head_dim
    queries = padded(padded(padded(queries, 3, width), 2, _SUBLANES), 0, shares)
    spans = (padded(x, 1, _SUBLANES) for x in (reads.starts, reads.ends))
    reads = Reads(padded(reads.pages, 1, block_pages), *spans)
    reads = Reads(*(padded(x, 0, shares) for x in reads))
    turns = len(queries) // shares
    height = queries.shape[2]

    def task_at(core: Any, turn: Any) -> Any:
        return jnp.minimum(turn, turns - 1) * shares + jax.lax.rem(core, shares)

    def of_task(*shape: int, ahead: int = 0, **options: Any) -> pl.BlockSpec:
        rest = (0,) * len(shape)
        return pl.BlockSpec((None, *shape), lambda core, turn, *_: (task_at(core, turn + ahead), *rest), **options)

    def of_split(last: int) -> pl.BlockSpec:
        shape = (None, None, kv_heads, height, last)
        return pl.BlockSpec(shape, lambda core, turn, *_: (jax.lax.div(core, shares), task_at(core, turn), 0, 0, 0))

    tables = [of_task(1, reads.pages.shape[1], ahead=ahead, memory_space=pltpu.SMEM) for ahead in (0, 1)]
    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(_CORES, turns),
        in_specs=[
            *tables,
            of_task(kv_heads, height, width),
            *[of_task(height, 1)] * 2,
            pl.BlockSpec(memory_space=pl.ANY),
        ],
        out_specs=[of_split(width), of_split(1)],
        scratch_shapes=[
            pltpu.VMEM((2, block_pages, *pool.shape[1:]), pool.dtype),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SMEM((1,), jnp.int32),
            *[pltpu.VMEM((kv_heads, height, last), jnp.float32) for last in (1, 1, width)],
        ],
    )
    shape = (splits, *queries.shape[:-1])
    outputs, log_totals = pl.pallas_call(
        functools.partial(_kernel, task_at=task_at, splits=splits, cap=cap),
        [jax.ShapeDtypeStruct((*shape, width), queries.dtype), jax.ShapeDtypeStruct((*shape, 1), jnp.float32)],
        grid_spec=spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=platform.interprets_pallas,
        name=PAGED_ATTENTION,
    )(
        *reads.page_range(page),
        *[reads.pages[:, None]] * 2,
        queries,
        reads.starts[..., None],
        reads.ends[..., None],
        pool,
    )
    return Partials(outputs[:, :tasks, :, :rows, -head_dim:], log_totals[:, :tasks, :, :rows, 0])


def _kernel(*refs: Any, task_at: Callable[[Any, Any], Any], splits: int, cap: float | None) -> None:
    first_ref, end_ref, pages_ref, next_pages_ref, query_ref, starts_ref, ends_ref, pool_ref = refs[:8]
    output_ref, log_total_ref, buffers, semaphores, stage_ref, *state_refs = refs[8:]
    _, block_pages, kv_heads, page, _ = buffers.shape
    core = pl.program_id(0)
    turn = pl.program_id(1)
    width = query_ref.shape[-1]
    task = task_at(core, turn)
    next_task = task_at(core, turn + 1)

    def first_block(task: Any) -> Any:
        """Blocks lie at fixed places in the list of pages, so that no row's sums depend on another row's span."""
        block = jax.lax.div(first_ref[task], block_pages)
        return block + jax.lax.rem(block + core, splits)

    def copy_block(table_ref: Any, task: Any, block: Any, stage: Any, action: str) -> None:
        """Starts or waits for the copies of a block's pages, but only of those that the task sees."""
        offset = block * block_pages

        @pl.loop(jnp.maximum(first_ref[task], offset), jnp.minimum(end_ref[task], offset + block_pages))
        def copy_page(number: Any) -> None:
            source = pool_ref.at[table_ref[0, number]]
            target = buffers.at[stage, number - offset]
            getattr(pltpu.make_async_copy(source, target, semaphores.at[stage]), action)()

    @pl.when(turn == 0)
    def start_core() -> None:
        buffers[...] = jnp.zeros(buffers.shape, buffers.dtype)  # What is not fetched gets the weight 0, so no NaN.
        stage_ref[0] = 0
        copy_block(pages_ref, task, first_block(task), 0, "start")

    def add_block(block: Any, stage: Any) -> None:
        places = block * block_pages * page + jax.lax.broadcasted_iota(jnp.int32, (1, block_pages * page), 1)
        seen = (starts_ref[...] <= places) & (places < ends_ref[...])

        @pl.loop(0, kv_heads, unroll=True)
        def add_head(head: Any) -> None:
            tokens = buffers[stage, :, head].reshape(block_pages * page, -1)
            scores = softcap(_product(query_ref[head], tokens[:, :width], 1), cap)

            def add_values(output: jax.Array, weights: jax.Array) -> jax.Array:
                return output + _product(weights.astype(tokens.dtype), tokens[:, -width:], 0)

            state = RunningSoftmax(*(ref[head] for ref in state_refs)).including(scores, seen, add_values)
            for ref, value in zip(state_refs, state, strict=True):
                ref[head] = value

    for ref, value in zip(state_refs, (HIDDEN, 0, 0), strict=True):
        ref[...] = jnp.full(ref.shape, value, jnp.float32)
    steps = pl.cdiv(pl.cdiv(end_ref[task], block_pages) - first_block(task), splits)

    @pl.loop(0, jnp.maximum(steps, 1))  # Even a task without pages starts the next one's.
    def take_block(step: Any) -> None:
        block = first_block(task) + step * splits
        stage = stage_ref[0]
        stage_ref[0] = 1 - stage
        pl.when(step + 1 < steps)(lambda: copy_block(pages_ref, task, block + splits, 1 - stage, "start"))

        @pl.when((step + 1 >= steps) & (turn + 1 < pl.num_programs(1)))
        def start_next_task() -> None:
            copy_block(next_pages_ref, next_task, first_block(next_task), 1 - stage, "start")

        copy_block(pages_ref, task, block, stage, "wait")
        pl.when(step < steps)(lambda: add_block(block, stage))

    output, log_total = RunningSoftmax(*(ref[...] for ref in state_refs)).result()
    log_total_ref[...] = log_total
    output_ref[...] = output.astype(output_ref.dtype)


def _product(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    dimensions = (((1,), (right_axis,)), ((), ()))
    return jax.lax.dot_general(left, right, dimensions, precision, preferred_element_type=jnp.float32)

"""FlashAttention (Dao, 2023) on Hopper GPUs, over just the blocks of 64 x 64 in which some query sees some key.

The mask is made in registers, from each token's position and subtree end. The backward pass is two kernels, one for
the queries and one for the keys and values, so that no sum depends on the order in which blocks run.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

from jaxrlhf.kernels import mosaic_gpu as gpu
from jaxrlhf.kernels.attention.patterns import KEPT, Pattern, Places, Visits
from jaxrlhf.kernels.costs import PER_KEY, costing
from jaxrlhf.kernels.products import padded
from jaxrlhf.kernels.softmax import HIDDEN, softcap
from jaxrlhf.runtime.platform import Platform

_BLOCK = gpu.ROWS
_STAGES = 2
_MOST_COLUMNS = 128  # The key and value gradients are made this many columns at a time, so that both fit the registers.


class _Layout(NamedTuple):
    positions: Any  # [blocks, block]
    subtree_ends: Any
    of_queries: Visits
    of_keys: Visits


def block_sizes(tokens: int, platform: Platform) -> tuple[int, int]:
    return _BLOCK, _BLOCK


def attend(
    pattern: Pattern, platform: Platform, *arrays: jax.Array, sinks: jax.Array | None, skipped: None
) -> jax.Array:
    *qkv, positions, subtree_ends = arrays
    tokens, _, head_dim = qkv[0].shape
    places = Places.in_blocks(_BLOCK, positions, subtree_ends)
    live = pattern.live(places, places)
    layout = _Layout(places.positions, places.subtree_ends, Visits.of(live), Visits.of(live.T))
    query, key, value = (padded(padded(x, 0, _BLOCK), 2, _BLOCK) for x in qkv)
    output = _attend(pattern, query, key, value, sinks, layout)
    return output[:tokens, :, :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array | None, layout: _Layout
) -> jax.Array:
    return _forward(pattern, query, key, value, sinks, layout)[0]


def _forward(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array | None, layout: _Layout
) -> tuple[jax.Array, Any]:
    tokens, heads, head_dim = query.shape
    group = query.shape[1] // key.shape[1]

    def kernel(query_ref: Any, key_ref: Any, value_ref: Any, peaks_ref: Any, layout: _Layout, *outputs: Any) -> None:
        block, head = map(jax.lax.axis_index, ("block", "head"))
        output_ref, log_total_ref = outputs
        visits = layout.of_queries

        def sources(step: Any) -> list[Any]:
            return [ref.at[_rows(visits.order[block, step]), jax.lax.div(head, group)] for ref in (key_ref, value_ref)]

        def with_tile(queries: Any) -> None:
            gpu.fetch((query_ref.at[_rows(block), head], queries))

            def add(step: jax.Array, state: Any, keys: Any, values: Any) -> Any:
                scores, seen = _scores(pattern, layout, queries, keys, block, visits.order[block, step], 0)
                return state.including(scores, seen, lambda output, weights: gpu.add_product(output, weights, values))

            start = gpu.start_softmax(head_dim, peaks_ref[head], float(sinks is not None))
            state = gpu.pipeline(visits.counts[block], _STAGES, sources, add, start)
            output, log_total = state.result()
            log_total_ref[head, _rows(block)] = log_total
            gpu.store(output, output_ref.at[_rows(block), head])

        pl.run_scoped(with_tile, gpu.tile((_BLOCK, head_dim), query.dtype))

    outputs = jax.ShapeDtypeStruct(query.shape, query.dtype), jax.ShapeDtypeStruct((heads, tokens), jnp.float32)
    start_peaks = jnp.full(heads, HIDDEN, jnp.float32) if sinks is None else sinks
    inputs = query, key, value, start_peaks, layout
    grid = {"block": tokens // _BLOCK, "head": heads}
    # Without the barrier, XLA runs the kernel a second time to write what the backward pass keeps.
    found = jax.lax.optimization_barrier(_launch("fwd", 2, kernel, grid, outputs, inputs))
    output, log_total = (checkpoint_name(x, KEPT) for x in found)
    return output, (query, key, value, sinks, layout, output, log_total)


def _backward(pattern: Pattern, saved: Any, d_output: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, sinks, layout, output, log_total = saved
    mean_slope = (output.astype(jnp.float32) * d_output).sum(-1).T
    inputs = query, d_output, key, value, log_total, mean_slope, layout
    d_sinks = None if sinks is None else -(jnp.exp(sinks[:, None] - log_total) * mean_slope).sum(1)
    return _query_gradient(pattern, *inputs), *_key_value_gradients(pattern, *inputs), d_sinks, None


def _query_gradient(pattern: Pattern, *inputs: Any) -> jax.Array:
    query, _, key, *_ = inputs
    tokens, heads, head_dim = query.shape
    group = query.shape[1] // key.shape[1]

    def kernel(*refs: Any) -> None:
        query_ref, d_output_ref, key_ref, value_ref, log_total_ref, mean_slope_ref, layout, d_query_ref = refs
        block, head = map(jax.lax.axis_index, ("block", "head"))
        visits = layout.of_queries

        def sources(step: Any) -> list[Any]:
            return [ref.at[_rows(visits.order[block, step]), jax.lax.div(head, group)] for ref in (key_ref, value_ref)]

        def with_tiles(queries: Any, d_outputs: Any) -> None:
            gpu.fetch((query_ref.at[_rows(block), head], queries), (d_output_ref.at[_rows(block), head], d_outputs))
            per_query = [gpu.load_vector(ref.at[head, _rows(block)], 0) for ref in (log_total_ref, mean_slope_ref)]

            def add(step: jax.Array, total: jax.Array, keys: Any, values: Any) -> jax.Array:
                scores, seen = _scores(pattern, layout, queries, keys, block, visits.order[block, step], 0)
                _, d_scores = _slopes(pattern, scores, seen, gpu.product(d_outputs, values), per_query, 0)
                return gpu.add_product(total, d_scores, keys)

            total = gpu.pipeline(visits.counts[block], _STAGES, sources, add, gpu.zeros(head_dim))
            gpu.store(total, d_query_ref.at[_rows(block), head])

        pl.run_scoped(with_tiles, *[gpu.tile((_BLOCK, head_dim), query.dtype)] * 2)

    grid = {"block": tokens // _BLOCK, "head": heads}
    output = jax.ShapeDtypeStruct(query.shape, query.dtype)
    return _launch("dq", 3, kernel, grid, output, inputs)


def _key_value_gradients(pattern: Pattern, *inputs: Any) -> tuple[jax.Array, jax.Array]:
    """Here a block's rows are keys, and its columns queries.

    Each query head has blocks of threads of its own, and their results are added afterwards. With one for each key
    head, most of the GPU would wait for the few that hold a shared prompt.
    """
    query, _, key, *_ = inputs
    tokens, kv_heads, head_dim = key.shape
    group = query.shape[1] // key.shape[1]

    def kernel(*refs: Any) -> None:
        query_ref, d_output_ref, key_ref, value_ref, log_total_ref, mean_slope_ref, layout, *output_refs = refs
        block, head = map(jax.lax.axis_index, ("block", "head"))
        kv_head = jax.lax.div(head, group)
        visits = layout.of_keys

        def sources(step: Any) -> list[Any]:
            return [ref.at[_rows(visits.order[block, step]), head] for ref in (query_ref, d_output_ref)]

        def of_columns(columns: Any, keys: Any, values: Any) -> None:
            gpu.fetch((key_ref.at[_rows(block), kv_head], keys), (value_ref.at[_rows(block), kv_head], values))

            def add(step: jax.Array, totals: Any, queries: Any, d_outputs: Any) -> Any:
                other = visits.order[block, step]
                per_query = [gpu.load_vector(ref.at[head, _rows(other)], 1) for ref in (log_total_ref, mean_slope_ref)]
                scores, seen = _scores(pattern, layout, keys, queries, block, other, 1)
                weights, d_scores = _slopes(pattern, scores, seen, gpu.product(values, d_outputs), per_query, 1)
                d_key = gpu.add_product(totals[0], d_scores, queries.at[:, columns])
                return d_key, gpu.add_product(totals[1], weights, d_outputs.at[:, columns])

            start = gpu.zeros(columns.size), gpu.zeros(columns.size)
            totals = gpu.pipeline(visits.counts[block], _STAGES, sources, add, start)
            for total, ref in zip(totals, output_refs, strict=True):
                gpu.store(total, ref.at[_rows(block), head, columns])

        for start in range(0, head_dim, _MOST_COLUMNS):
            columns = pl.ds(start, min(head_dim - start, _MOST_COLUMNS))
            pl.run_scoped(functools.partial(of_columns, columns), *[gpu.tile((_BLOCK, head_dim), key.dtype)] * 2)

    grid = {"block": tokens // _BLOCK, "head": kv_heads * group}
    by_head = _launch("dkv", 4, kernel, grid, (jax.ShapeDtypeStruct(query.shape, key.dtype),) * 2, inputs)
    d_key, d_value = (x.reshape(tokens, kv_heads, group, head_dim).sum(2, jnp.float32) for x in by_head)
    return d_key.astype(key.dtype), d_value.astype(key.dtype)


def _launch(name: str, products: int, kernel: Any, grid: Any, outputs: Any, inputs: Any) -> Any:
    with costing(PER_KEY, 2 * products * inputs[0].size, 0):
        return gpu.launch(f"tree_attention_{name}", kernel, grid, outputs, *inputs)


def _rows(block: Any) -> Any:
    return pl.ds(block * _BLOCK, _BLOCK)


def _scores(
    pattern: Pattern, layout: _Layout, left: Any, right: Any, left_block: Any, right_block: Any, query_axis: int
) -> tuple[jax.Array, jax.Array]:
    """The capped scores of two blocks, and their mask. `query_axis` is 0 if `left` has the queries, and else 1."""
    scores = softcap(gpu.product(left, right), pattern.softcap)

    def places(block: Any, axis: int) -> Places:
        stored = (gpu.spread(gpu.load_vector(ref.at[block], axis), scores, axis) for ref in layout[:2])
        return Places(block * _BLOCK + gpu.indices(scores, axis), *stored)

    rows = places(left_block, 0)
    columns = places(right_block, 1)
    seen = pattern.sees(rows, columns) if query_axis == 0 else pattern.sees(columns, rows)
    return scores, seen


def _slopes(
    pattern: Pattern, scores: jax.Array, seen: jax.Array, d_weights: jax.Array, per_query: list[jax.Array], axis: int
) -> tuple[jax.Array, jax.Array]:
    """The softmax's weights, and the gradient of the scores before their cap."""
    log_total, mean_slope = (gpu.spread(vector, scores, axis) for vector in per_query)
    weights = jnp.where(seen, jnp.exp(scores - log_total), 0.0)
    d_scores = weights * (d_weights - mean_slope)
    if pattern.softcap is not None:
        d_scores *= 1 - scores * scores / pattern.softcap**2
    return weights, d_scores


_attend.defvjp(_forward, _backward)

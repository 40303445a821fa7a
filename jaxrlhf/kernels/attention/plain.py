"""The reference, in plain JAX. As in FlashAttention (Dao et al., 2022), each block of queries visits the blocks of
keys that it sees, with a running softmax. JAX cannot differentiate a loop of unknown length, hence the custom gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.kernels.attention.patterns import KEPT, Pattern, Places, Visits
from jaxrlhf.kernels.products import contract, padded
from jaxrlhf.kernels.softmax import HIDDEN, RunningSoftmax, softcap
from jaxrlhf.runtime.platform import Platform

KEY_LOOP = "key_blocks"  # Its name in profiles and in compiled programs.


class _Visits(NamedTuple):
    """What each block of queries needs to find and mask its keys."""

    places: Places
    keys: Visits
    skipped: jax.Array | None


def block_sizes(tokens: int, platform: Platform) -> tuple[int, int]:
    block = min(platform.attention_block * (1 if tokens < 4096 else 2), tokens)
    return block, block


def attend(
    pattern: Pattern,
    platform: Platform,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    positions: jax.Array,
    subtree_ends: jax.Array,
    sinks: jax.Array | None,
    skipped: jax.Array | None,
) -> jax.Array:
    tokens, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    block, _ = block_sizes(tokens, platform)
    places = Places.in_blocks(block, positions, subtree_ends)
    live = pattern.live(places, places)

    def in_blocks(x: jax.Array) -> jax.Array:
        """[blocks, kv_heads, block x heads of a group, head_dim]"""
        x = padded(x, 0, block).reshape(len(live), block, kv_heads, -1, x.shape[-1])
        return x.swapaxes(1, 2).reshape(len(live), kv_heads, -1, x.shape[-1])

    if skipped is not None:
        skipped = padded(skipped, 0, block).reshape(len(live), block, -1)
    visits = _Visits(places, Visits.of(live), skipped)
    if sinks is not None:
        sinks = in_blocks(jnp.broadcast_to(sinks[:, None], (tokens, heads, 1)))[..., 0]
    output = _attend(pattern, in_blocks(query), in_blocks(key), in_blocks(value), sinks, visits)
    return output.reshape(len(live), kv_heads, block, -1).swapaxes(1, 2).reshape(-1, heads, head_dim)[:tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array | None, visits: _Visits
) -> jax.Array:
    return _forward(pattern, query, key, value, sinks, visits)[0]


def _forward(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array | None, visits: _Visits
) -> tuple[jax.Array, Any]:
    def of_block(scanned: tuple[jax.Array, jax.Array | None, _Visits]) -> tuple[jax.Array, jax.Array]:
        queries, sinks, own = scanned

        def add(index: jax.Array, state: RunningSoftmax) -> RunningSoftmax:
            def add_values(output: jax.Array, weights: jax.Array) -> jax.Array:
                return output + contract("hqk,hkd->hqd", weights.astype(value.dtype), value[index], jnp.float32)

            scores, mask = _scores(pattern, queries, key[index], own, visits.places.at(index))
            return state.including(scores, mask, add_values)

        zero = jnp.zeros(queries.shape[:2])
        start = (zero + HIDDEN, zero) if sinks is None else (sinks, zero + 1)
        output, log_total = _over_keys(own.keys, add, RunningSoftmax(*start, jnp.zeros(queries.shape))).result()
        return output.astype(value.dtype), log_total

    output, log_total = (checkpoint_name(x, KEPT) for x in jax.lax.map(of_block, (query, sinks, visits)))
    return output, (query, key, value, sinks, visits, output, log_total)


def _backward(pattern: Pattern, saved: Any, d_output: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, sinks, visits, output, log_total = saved
    dtype = value.dtype

    def of_block(sums: tuple[jax.Array, jax.Array], scanned: Any) -> tuple[Any, jax.Array]:
        queries, own, log_total, d_output, mean_slope = scanned

        def add(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_queries, d_key, d_value = state
            scores, mask = _scores(pattern, queries, key[index], own, visits.places.at(index))
            weights = jnp.where(mask, jnp.exp(scores - log_total[..., None]), 0)
            d_scores = weights * (contract("hqd,hkd->hqk", d_output, value[index], jnp.float32) - mean_slope)
            if pattern.softcap is not None:
                d_scores *= 1 - jnp.square(scores / pattern.softcap)
            d_scores = d_scores.astype(dtype)
            return (
                d_queries + contract("hqk,hkd->hqd", d_scores, key[index], jnp.float32),
                _add_at(d_key, index, contract("hqk,hqd->hkd", d_scores, queries, jnp.float32)),
                _add_at(d_value, index, contract("hqk,hqd->hkd", weights.astype(dtype), d_output, jnp.float32)),
            )

        d_queries, d_key, d_value = _over_keys(own.keys, add, (jnp.zeros(queries.shape), *sums))
        return (d_key, d_value), d_queries.astype(dtype)

    mean_slope = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)
    zeros = jnp.zeros(key.shape), jnp.zeros(value.shape)
    (d_key, d_value), d_query = jax.lax.scan(of_block, zeros, (query, visits, log_total, d_output, mean_slope))
    d_sinks = None if sinks is None else -jnp.exp(sinks - log_total) * mean_slope[..., 0]
    return d_query, d_key.astype(dtype), d_value.astype(dtype), d_sinks, None


def _scores(
    pattern: Pattern, queries: jax.Array, keys: jax.Array, own: _Visits, key_places: Places
) -> tuple[jax.Array, jax.Array]:
    mask = pattern.mask(own.places, key_places, own.skipped)
    scores = softcap(contract("hqd,hkd->hqk", queries, keys, jnp.float32), pattern.softcap)
    return scores, jnp.repeat(mask, queries.shape[1] // len(mask), axis=0)


def _over_keys(visits: Visits, add: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    with jax.named_scope(KEY_LOOP):
        return jax.lax.fori_loop(0, visits.counts, lambda turn, state: add(visits.order[turn], state), start)


def _add_at(blocks: jax.Array, index: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + block, index, 0)


_attend.defvjp(_forward, _backward)

"""Top-k and top-p, for the sampler and for a trainer that follows it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Truncation = tuple[int | None, float | None]  # top_k and top_p
_Mass = Callable[[jax.Array], jax.Array]  # From logits to probabilities, up to a factor for each row.

NARROWING_LOOP = "top_p_passes"  # Its name in profiles and in compiled programs.
_PARTS = 16  # The parts that one pass divides an interval into.
_SUMMED = 128  # The logits in one partial sum.
_BLOCK = 32  # The logits in a block to search.
_CANDIDATES = 256  # The most logits that are left at the end.


def truncate(logits: jax.Array, top_k: int | None, top_p: float | None, scale: Any = 1.0) -> jax.Array:
    """[..., vocabulary] logits times each row's scale, and -inf outside the top k and then the top p of those."""
    if top_p == 1:
        top_p = None
    scale = jnp.broadcast_to(scale, logits.shape[:-1])
    scaled = logits * scale[..., None]
    if top_k is None and top_p is None:
        return scaled
    best = logits if top_k is None else jax.lax.top_k(logits, min(top_k, logits.shape[-1]))[0]
    lowest = best.min(-1) if top_p is None else _nucleus_floor(best.astype(jnp.float32), top_p, scale)
    return jnp.where(logits >= lowest[..., None], scaled, -jnp.inf)


def cutoff(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """A threshold halfway between the last logit kept and the first dropped, so that rounding moves none across it."""
    kept = truncate(logits, top_k, top_p) > -jnp.inf
    return (logits.min(-1, where=kept, initial=jnp.inf) + logits.max(-1, where=~kept, initial=-jnp.inf)) / 2


class _Interval(NamedTuple):
    """For each row: the floor is at least `low`, and below `high`."""

    low: jax.Array
    high: jax.Array
    mass_above: jax.Array  # Of the logits from `high` up.


def _nucleus_floor(logits: jax.Array, top_p: float, scale: jax.Array) -> jax.Array:
    """The highest logit that has `top_p` of the probability at or above it.

    It takes four passes and no sort: one for the range, two that narrow it, and one that finds the few logits left.
    Only a row with hundreds of different logits that close together takes further ones.
    """
    lowest, peak, _ = _range(logits, logits > -jnp.inf)

    def mass_of(values: jax.Array) -> jax.Array:
        """Scales the logits here, so that no scaled copy of all of them is ever stored."""
        own_peak, own_scale = (jnp.expand_dims(x, range(peak.ndim, values.ndim)) for x in (peak, scale))
        return jnp.exp((values - own_peak) * own_scale)

    if logits.shape[-1] <= _CANDIDATES:
        return _floor_among(logits, mass_of, top_p * mass_of(logits).sum(-1))

    blocks = jnp.pad(logits, [(0, 0)] * peak.ndim + [(0, -logits.shape[-1] % _SUMMED)], constant_values=-jnp.inf)
    blocks = blocks.reshape(*peak.shape, -1, _BLOCK)
    # Even all logits together that lie this far below the peak have less than the mass that is cut off.
    reach = math.log(2 * logits.shape[-1] / (1 - top_p)) / scale
    whole = _Interval(jnp.maximum(lowest, peak - reach), peak + 1e-3 + 1e-6 * jnp.abs(peak), jnp.zeros_like(peak))
    total, masses = _masses(blocks, mass_of, whole)
    wanted = top_p * total

    def narrow(state: tuple[_Interval, jax.Array, jax.Array]) -> tuple[_Interval, jax.Array, jax.Array]:
        interval, _, is_crowded = state
        narrower = _part_with(interval, _masses(blocks, mass_of, interval)[1], wanted)
        interval = jax.tree.map(lambda new, old: jnp.where(is_crowded, new, old), narrower, interval)
        lows, highs, counts = _range(blocks, _is_within(blocks, interval))
        return interval, counts, (counts.sum(-1) > _CANDIDATES) & (lows.min(-1) < highs.max(-1))

    start = _part_with(whole, masses, wanted), jnp.zeros(blocks.shape[:-1], int), jnp.ones(peak.shape, bool)
    with jax.named_scope(NARROWING_LOOP):
        interval, counts, _ = jax.lax.while_loop(lambda state: state[2].any(), narrow, start)
    floor = _floor_among(_candidates(blocks, interval, counts), mass_of, wanted - interval.mass_above)
    return jnp.minimum(floor, interval.high)  # Rounding may have left the interval empty.


def _range(values: jax.Array, where: jax.Array) -> tuple[jax.Array, ...]:
    """The lowest, the highest and the number of those chosen, in one pass."""

    def combined(a: Any, b: Any) -> tuple[jax.Array, ...]:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]), a[2] + b[2]

    terms = jnp.where(where, values, jnp.inf), jnp.where(where, values, -jnp.inf), where.astype(jnp.int32)
    return jax.lax.reduce(terms, (jnp.inf, -jnp.inf, 0), combined, [values.ndim - 1])


def _edges(interval: _Interval) -> list[jax.Array]:
    """The edges between the interval's parts."""
    return [interval.low + (interval.high - interval.low) * (part / _PARTS) for part in range(1, _PARTS)]


def _masses(blocks: jax.Array, mass_of: _Mass, interval: _Interval) -> tuple[jax.Array, jax.Array]:
    """The whole mass, and [..., edges]: that from each edge up. As one reduction, it reads the logits once."""
    blocks = blocks.reshape(*interval.low.shape, -1, _SUMMED)
    mass = mass_of(blocks)
    terms = [mass, *(jnp.where(blocks >= edge[..., None, None], mass, 0) for edge in _edges(interval))]
    sums = jax.lax.reduce(terms, [0.0] * len(terms), lambda a, b: list(map(jnp.add, a, b)), [blocks.ndim - 1])
    sums = jnp.stack(sums, axis=-2).sum(-1)  # In two stages, they round less.
    return sums[..., 0], sums[..., 1:]


def _part_with(interval: _Interval, masses: jax.Array, wanted: jax.Array) -> _Interval:
    """The part in which the mass from above reaches what is wanted."""
    edges = jnp.stack([interval.low, *_edges(interval), interval.high], axis=-1)
    above = jnp.concatenate([masses, interval.mass_above[..., None]], axis=-1)
    part = (masses >= wanted[..., None]).sum(-1, keepdims=True)
    return _Interval(*(jnp.take_along_axis(x, part, -1)[..., 0] for x in (edges, edges[..., 1:], above)))


def _is_within(blocks: jax.Array, interval: _Interval) -> jax.Array:
    return (interval.low[..., None, None] <= blocks) & (blocks < interval.high[..., None, None])


def _candidates(blocks: jax.Array, interval: _Interval, counts: jax.Array) -> jax.Array:
    """[..., candidates]: the first logits in the interval, and then -inf. It reads only their blocks."""
    numbers = jnp.arange(_CANDIDATES)
    ends = counts.cumsum(-1)
    find = jnp.vectorize(
        lambda ends: jnp.searchsorted(ends, numbers, "right", method="scan_unrolled"), signature="(b)->(c)"
    )
    chosen = find(ends)
    ranks = numbers - jnp.take_along_axis(ends - counts, chosen, -1, mode="clip")
    own = jnp.take_along_axis(blocks, chosen[..., None], -2, mode="clip")
    is_within = _is_within(own, interval)
    is_taken = is_within & (is_within.cumsum(-1) == ranks[..., None] + 1)
    return own.max(-1, where=is_taken, initial=-jnp.inf)


def _floor_among(values: jax.Array, mass_of: _Mass, wanted: jax.Array) -> jax.Array:
    """The highest value with the wanted mass at or above it, or the lowest if rounding or ties leave none."""
    mass = mass_of(values)
    from_each = jnp.where(values[..., None, :] >= values[..., None], mass[..., None, :], 0).sum(-1)
    lowest, *_ = _range(values, values > -jnp.inf)
    return jnp.maximum(lowest, values.max(-1, where=from_each >= wanted[..., None], initial=-jnp.inf))

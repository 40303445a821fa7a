"""The reference: a loop over the tiles in use."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.grouped.groups import ExpertStack, Tiling, experts_of_tiles, power_of_two
from jaxrlhf.kernels.products import contract, project
from jaxrlhf.runtime.platform import Platform

# The loop's name in profiles and in compiled programs. Its iterations under an even load are appended, for `plan`.
TILE_LOOP = "expert_tiles_"


def tile_rows(load: float, platform: Platform, *, is_sampler: bool) -> int:
    rows = min(4 * load, max(load, 128)) if _takes_all_at_once(platform, is_sampler) else load / 2
    return power_of_two(rows, *platform.expert_rows)


def forward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    if _takes_all_at_once(tiling.platform, stack.layer is None):
        return _all_at_once(tiling, rows, stack.weights[0], sizes)

    def product(own: jax.Array, weight: jax.Array) -> jax.Array:
        return project(own, weight, arranged=tiling.platform.arranges_products)

    return _by_tiles(tiling, product, rows, stack, sizes, stack.weights.shape[2])


def backward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    def product(own: jax.Array, weight: jax.Array) -> jax.Array:
        return contract("ro,oi->ri", own, weight)

    return _by_tiles(tiling, product, rows, stack, sizes, stack.weights.shape[3])


def outer(tiling: Tiling, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    def tile(x: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, start, tiling.rows)

    def add(start: jax.Array, expert: jax.Array, sums: jax.Array) -> jax.Array:
        total = sums[expert] + contract("ro,ri->oi", tile(left, start), tile(right, start), jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, total, expert, 0)

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]))
    return _over_tiles(tiling, sizes, len(left), add, zeros).astype(left.dtype)


def _takes_all_at_once(platform: Platform, is_sampler: bool) -> bool:
    """On an accelerator, an iteration for each of the sampler's small tiles costs more than reading every expert."""
    return is_sampler and platform.name != "cpu"


def _all_at_once(tiling: Tiling, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """The product as a loop in which each iteration takes the next tile of every expert."""

    def add(turn: jax.Array, results: jax.Array) -> jax.Array:
        offsets = turn * tiling.rows + jnp.arange(tiling.rows)
        places = jnp.where(offsets < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + offsets, len(rows))
        own = rows.at[places].get(mode="clip")
        return results.at[places].set(contract("eri,eoi->ero", own, weights), mode="drop")

    usual_iterations = math.ceil(tiling.usual_tiles / len(sizes))
    with jax.named_scope(f"{TILE_LOOP}{usual_iterations}"):
        iterations = sizes.max() // tiling.rows
        return jax.lax.fori_loop(0, iterations, add, jnp.zeros((len(rows), weights.shape[1]), rows.dtype))


def _by_tiles(
    tiling: Tiling, product: Callable[..., jax.Array], rows: jax.Array, stack: ExpertStack, sizes: jax.Array, width: int
) -> jax.Array:
    def add(start: jax.Array, expert: jax.Array, results: jax.Array) -> jax.Array:
        found = product(jax.lax.dynamic_slice_in_dim(rows, start, tiling.rows), stack.flat[stack.first + expert])
        return jax.lax.dynamic_update_slice_in_dim(results, found, start, 0)

    return _over_tiles(tiling, sizes, len(rows), add, jnp.zeros((len(rows), width), rows.dtype))


def _over_tiles(
    tiling: Tiling, sizes: jax.Array, rows: int, add: Callable[..., jax.Array], start: jax.Array
) -> jax.Array:
    experts = experts_of_tiles(sizes, tiling.rows, rows // tiling.rows)

    def turn(tile: jax.Array, results: jax.Array) -> jax.Array:
        return add(tile * tiling.rows, experts[tile], results)

    with jax.named_scope(f"{TILE_LOOP}{tiling.usual_tiles}"):
        return jax.lax.fori_loop(0, sizes.sum() // tiling.rows, turn, start)

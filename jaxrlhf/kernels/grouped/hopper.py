"""Grouped products on Hopper GPUs. A block of threads makes one tile of the result, and reads the weights in place."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrlhf.kernels import mosaic_gpu as gpu
from jaxrlhf.kernels.grouped.groups import GROUPED_PRODUCT, ExpertStack, Tiling, experts_of_tiles, power_of_two
from jaxrlhf.runtime.platform import Platform

_TILE = 128
_DEPTH = 64
_STAGES = 3
_LEAST_ROWS = 16


def tile_rows(load: float, platform: Platform, *, is_sampler: bool) -> int:
    """In the sampler most experts should fit one tile, as each tile reads its expert's weights."""
    return power_of_two(2 * load, _LEAST_ROWS, gpu.ROWS) if is_sampler else _TILE


def forward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    return _by_tiles(tiling.rows, rows, stack, sizes, transposed=True)


def backward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    return _by_tiles(tiling.rows, rows, stack, sizes, transposed=False)


def outer(tiling: Tiling, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), left.dtype)
    height, width = map(_tile_size, output.shape[1:])

    def kernel(left_ref: Any, right_ref: Any, starts_ref: Any, sizes_ref: Any, output_ref: Any) -> None:
        expert, row, column = map(jax.lax.axis_index, ("group", "row", "column"))
        own_rows = pl.ds(row * height, height)
        own_columns = pl.ds(column * width, width)
        start = starts_ref[expert]

        def sources(step: Any) -> list[Any]:
            summed = pl.ds(pl.multiple_of(start + step * _DEPTH, _DEPTH), _DEPTH)
            return [left_ref.at[summed, own_rows], right_ref.at[summed, own_columns]]

        steps = jax.lax.div(sizes_ref[expert], _DEPTH)
        _sum_products(steps, sources, (True, False), output_ref.at[expert, own_rows, own_columns])

    grid = {"group": len(sizes), "row": output.shape[1] // height, "column": output.shape[2] // width}
    return gpu.launch(GROUPED_PRODUCT, kernel, grid, output, left, right, sizes.cumsum() - sizes, sizes)


@functools.partial(jax.jit, static_argnames=("height", "transposed"))  # So that the sampler's layers share one kernel.
def _by_tiles(height: int, rows: jax.Array, stack: ExpertStack, sizes: jax.Array, transposed: bool) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(rows), stack.flat.shape[1 if transposed else 2]), rows.dtype)
    width = _tile_size(output.shape[1])
    tiles = len(rows) // height
    experts = experts_of_tiles(sizes, height, tiles)
    places = jnp.where(experts < len(sizes), stack.first + experts, -1)

    def kernel(rows_ref: Any, weights_ref: Any, places_ref: Any, output_ref: Any) -> None:
        tile, column = map(jax.lax.axis_index, ("tile", "column"))
        own_rows = pl.ds(tile * height, height)
        own_columns = pl.ds(column * width, width)
        place = places_ref[tile]

        def sources(step: Any) -> list[Any]:
            summed = pl.ds(step * _DEPTH, _DEPTH)
            part = (own_columns, summed) if transposed else (summed, own_columns)
            return [rows_ref.at[own_rows, summed], weights_ref.at[place, *part]]

        @pl.when(place >= 0)
        def if_in_use() -> None:
            _sum_products(rows.shape[1] // _DEPTH, sources, (False, transposed), output_ref.at[own_rows, own_columns])

    grid = {"tile": tiles, "column": output.shape[1] // width}
    return gpu.launch(GROUPED_PRODUCT, kernel, grid, output, rows, stack.flat, places)


def _tile_size(size: int) -> int:
    return _TILE if size % _TILE == 0 else _DEPTH


def _sum_products(steps: Any, sources: Callable[[Any], list[Any]], transposed: tuple[bool, bool], target: Any) -> None:
    """Writes the sum over the steps of left x right. `transposed` says which of the two are stored transposed."""

    def into(accumulator: Any) -> jax.Array:
        def add(step: jax.Array, carry: None, *tiles: Any) -> None:
            left, right = (x.transpose((1, 0)) if flip else x for x, flip in zip(tiles, transposed, strict=True))
            plgpu.wgmma(accumulator, left, right)
            plgpu.wgmma_wait(0)  # Before the tiles are fetched anew. Another block of threads fills the gap.

        gpu.pipeline(steps, _STAGES, sources, add, None)
        return accumulator[...]

    gpu.store(pl.run_scoped(into, plgpu.ACC(gpu.in_whole_blocks(target.shape), jnp.float32)), target)

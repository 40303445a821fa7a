"""Grouped products on Hopper GPUs.

tokamax's `ragged_dot` serves the sampler and the weights' gradients. It takes weights only as an array of their own,
with the inputs first, so a pass would have to copy each layer's experts for it. There `_in_place` reads the stack.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import tokamax
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.pallas import mosaic_gpu as plgpu
from tokamax._src import gpu_utils

from jaxrlhf.kernels import mosaic_gpu as gpu
from jaxrlhf.kernels.grouped.groups import GROUPED_PRODUCT, ExpertStack, Tiling, experts_of_tiles
from jaxrlhf.runtime.platform import Platform

_TILE = 128  # Also the rows that tokamax sums at a time, so it never meets what lies past the last expert's.
_SAMPLER_TILE, _DEPTH, _STAGES = 8, 64, 3
_BY_ROWS = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])

# It warns for each shape that it has no tuned setting for.
logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("Autotuning cache miss"))


def tile_rows(load: float, platform: Platform, *, is_sampler: bool) -> int:
    return _SAMPLER_TILE if is_sampler else _TILE


def forward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    if stack.layer is None:  # The sampler stores them transposed, so this moves nothing.
        return _tokamax(rows, stack.weights[0].mT, sizes, _BY_ROWS)
    return _in_place(rows, stack, sizes, transposed=True)


def backward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    return _in_place(rows, stack, sizes, transposed=False)


def outer(tiling: Tiling, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    # tokamax transposes it. The compiler would otherwise transpose all the float32 arrays that it is made from.
    left = with_layout_constraint(jax.lax.optimization_barrier(left), Layout(major_to_minor=(0, 1)))
    return _tokamax(left, right, sizes, _OVER_ROWS)


def _tokamax(left: jax.Array, right: jax.Array, sizes: jax.Array, dimensions: Any) -> jax.Array:
    with _for_hopper(), jax.named_scope(GROUPED_PRODUCT):
        return tokamax.ragged_dot_general(left, right, sizes, dimensions, implementation="mosaic_gpu")


@contextlib.contextmanager
def _for_hopper() -> Iterator[None]:
    """tokamax asks the default device for its kind, and in `plan` and in the interpreter that is another."""
    if gpu_utils.is_sm90():
        yield
        return
    with mock.patch.object(gpu_utils, "is_sm90", lambda device=None: True):
        yield


def _in_place(rows: jax.Array, stack: ExpertStack, sizes: jax.Array, transposed: bool) -> jax.Array:
    (count, depth), width = rows.shape, stack.flat.shape[1 if transposed else 2]
    columns, tiles = _TILE if width % _TILE == 0 else _DEPTH, count // _TILE
    experts = experts_of_tiles(sizes, _TILE, tiles)
    places = jnp.where(experts < len(sizes), stack.first + experts, -1)

    def kernel(rows_ref: Any, weights_ref: Any, places_ref: Any, output_ref: Any) -> None:
        tile, column = map(jax.lax.axis_index, ("tile", "column"))
        own_rows, own_columns, place = pl.ds(tile * _TILE, _TILE), pl.ds(column * columns, columns), places_ref[tile]

        def sources(step: Any) -> list[Any]:
            summed = pl.ds(step * _DEPTH, _DEPTH)
            weights = (
                weights_ref.at[place, own_columns, summed] if transposed else weights_ref.at[place, summed, own_columns]
            )
            return [rows_ref.at[own_rows, summed], weights]

        def multiply(accumulator: Any) -> jax.Array:
            def add(step: jax.Array, carry: None, left: Any, right: Any) -> None:
                plgpu.wgmma(accumulator, left, right.transpose((1, 0)) if transposed else right)
                plgpu.wgmma_wait(0)  # Before the tiles are fetched anew. Another block of threads fills the gap.

            gpu.pipeline(depth // _DEPTH, _STAGES, sources, add, None)
            return accumulator[...]

        @pl.when(place >= 0)
        def if_in_use() -> None:
            found = pl.run_scoped(multiply, plgpu.ACC((_TILE, columns), jnp.float32))
            gpu.store(found, output_ref.at[own_rows, own_columns])

    grid, output = {"tile": tiles, "column": width // columns}, jax.ShapeDtypeStruct((count, width), rows.dtype)
    return gpu.launch(GROUPED_PRODUCT, kernel, grid, output, rows, stack.flat, places)

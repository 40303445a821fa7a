"""What our kernels for Hopper GPUs share. In each, one warpgroup works on blocks of 64 rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.softmax import RunningSoftmax
from jaxrlhf.runtime.mesh import AXIS_NAMES

ROWS = 64
_MATRIX = plgpu.Layout.WGMMA
_SWIZZLE_BYTES = 128


def launch(name: str, body: Callable[..., None], grid: dict[str, int], outputs: Any, *inputs: Any) -> Any:
    """`body` takes the inputs and then the outputs, all in the GPU's main memory."""
    assert not grid.keys() & set(AXIS_NAMES), "`axis_index` would give the device's place in the mesh."
    options = plgpu.CompilerParams(approx_math=True)
    kernel = plgpu.kernel(
        body, out_type=outputs, grid=tuple(grid.values()), grid_names=tuple(grid), compiler_params=options
    )
    with jax.named_scope(name):
        return kernel(*inputs)


def tile(shape: Sequence[int], dtype: Any) -> Any:
    """Shared memory, laid out for the tensor cores."""
    tiling = plgpu.TilingTransform((8, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(tuple(shape), dtype, transforms=(tiling, plgpu.SwizzleTransform(_SWIZZLE_BYTES)))


def in_whole_blocks(shape: Sequence[int]) -> tuple[int, int]:
    """The tensor cores take 64 rows in any case. Those that were not fetched hold anything, and are not stored."""
    return round_up(shape[0], ROWS), shape[1]


def fetch(*copies: tuple[Any, Any]) -> None:
    """Copies each source to its tile, and waits for them."""

    def with_barrier(barrier: Any) -> None:
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, barrier)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(with_barrier, plgpu.Barrier(num_arrivals=len(copies)))


def store(values: jax.Array, target: Any) -> None:
    """Writes as many of the rows as the target has."""

    def through_tile(buffer: Any) -> None:
        buffer[...] = values.astype(target.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(0, target.shape[0])], target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through_tile, tile(values.shape, target.dtype))


def pipeline(
    steps: Any, stages: int, sources: Callable[[Any], Sequence[Any]], body: Callable[..., Any], carry: Any
) -> Any:
    """Runs `carry = body(step, carry, *tiles)` for each step, and prefetches the `sources` of the next steps."""

    def with_buffers(buffers: list[Any], barriers: Any) -> Any:
        def start(step: Any, stage: Any) -> None:
            for source, buffer in zip(sources(step), buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage, pl.ds(0, source.shape[0])], barriers.at[stage])

        def take(step: jax.Array, carry: Any) -> Any:
            stage = jax.lax.rem(step, stages)
            plgpu.barrier_wait(barriers.at[stage])
            carry = body(step, carry, *(buffer.at[stage] for buffer in buffers))
            pl.when(step + stages < steps)(functools.partial(start, step + stages, stage))
            return carry

        for stage in range(stages):
            pl.when(stage < steps)(functools.partial(start, stage, stage))
        return jax.lax.fori_loop(0, steps, take, carry)

    described = [tile((stages, *in_whole_blocks(source.shape)), source.dtype) for source in sources(0)]
    return pl.run_scoped(with_buffers, described, plgpu.Barrier(num_arrivals=len(described), num_barriers=stages))


def product(left: Any, right: Any) -> jax.Array:
    """left x right^T, of two tiles."""

    def into(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(into, plgpu.ACC((left.shape[0], right.shape[0]), jnp.float32))


def add_product(total: jax.Array, left: jax.Array, right: Any) -> jax.Array:
    """total + left x right, where only `right` is a tile."""
    rounded = left.astype(right.dtype)
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, rounded, right))(plgpu.ACC.init(total))


def zeros(width: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), _MATRIX)


def start_softmax(width: int, peak: Any, total: float) -> RunningSoftmax:
    def per_row(value: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), _MATRIX.reduce(1))

    return RunningSoftmax(per_row(peak), per_row(total), zeros(width))


def indices(like: jax.Array, axis: int) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcasted_iota(jnp.int32, like.shape, axis), _MATRIX)


def load_vector(source: Any, axis: int) -> jax.Array:
    """A value for each row (axis 0) or each column (axis 1) of a block, from main memory."""
    return plgpu.load(source, layout=_MATRIX.reduce(1 - axis), optimized=False)


def spread(vector: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [axis])

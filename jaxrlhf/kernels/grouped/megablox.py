"""JAX's megablox kernels, for TPUs."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.grouped.groups import ExpertStack, Tiling, power_of_two
from jaxrlhf.runtime.platform import Platform

# The package gives the module's name to one of its functions.
_megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
_LANES = 128
_MOST_COLUMNS = 1024


def tile_rows(load: float, platform: Platform, *, is_sampler: bool) -> int:
    return power_of_two(2 * load, 16, 256) if is_sampler else power_of_two(load / 2, 128, 512)


def forward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    return _product(tiling, rows, stack, sizes, transpose_rhs=True)


def backward(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    return _product(tiling, rows, stack, sizes, transpose_rhs=False)


def outer(tiling: Tiling, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    return _megablox.tgmm(left.T, right, sizes, left.dtype, **_options(tiling, left.shape[1], right.shape[1]))


def _product(tiling: Tiling, rows: jax.Array, stack: ExpertStack, sizes: jax.Array, transpose_rhs: bool) -> jax.Array:
    """The other layers' experts get no rows, and the kernel visits none of those."""
    all_sizes = jax.lax.dynamic_update_slice_in_dim(jnp.zeros(len(stack.flat), jnp.int32), sizes, stack.first, 0)
    options = _options(tiling, rows.shape[1], stack.flat.shape[1 if transpose_rhs else 2])
    return _megablox.gmm(rows, stack.flat, all_sizes, rows.dtype, transpose_rhs=transpose_rhs, **options)


def _options(tiling: Tiling, *widths: int) -> dict[str, Any]:
    def columns(width: int) -> int:
        """The widest tile that divides the width, if one does."""
        if width <= _MOST_COLUMNS:
            return width
        divisors = [size for size in range(_LANES, _MOST_COLUMNS + 1, _LANES) if width % size == 0]
        return max(divisors, default=_MOST_COLUMNS // 2)

    return {"tiling": (tiling.rows, *map(columns, widths)), "interpret": tiling.platform.interprets_pallas}

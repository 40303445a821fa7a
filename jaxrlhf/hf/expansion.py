"""Expands weights that files hold in FP8 or MXFP4."""

import functools

import jax
import jax.numpy as jnp

from jaxrlhf.errors import UserError

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # The magnitudes of a 4-bit float, whose highest bit is the sign.


@functools.partial(jax.jit, static_argnums=2)
def expand_fp8(codes: jax.Array, scales: jax.Array, block: tuple[int, ...] | None) -> jax.Array:
    """There is a scale for each block of the last two axes, for each row, or for all."""
    scales = scales.astype(jnp.float32).reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for axis in (-2, -1):
        size, rest = divmod(codes.shape[axis], scales.shape[axis])
        if block and scales.shape[axis] > 1:
            size = block[axis]
        elif rest:
            raise UserError(f"FP8 scales of shape {scales.shape} do not fit {codes.shape}, and no block size is given.")
        scales = scales.take(jnp.arange(codes.shape[axis]) // size, axis=axis)
    return codes.astype(jnp.float32) * scales


@jax.jit
def expand_mxfp4(blocks: jax.Array, exponents: jax.Array) -> jax.Array:
    """From [experts, outputs, blocks, 16] bytes, with the low half of each first, to [experts, inputs, outputs]."""
    codes = jnp.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*blocks.shape[:-1], -1).astype(jnp.int32)
    magnitudes = jax.lax.select_n(codes & 7, *(jnp.full(codes.shape, level, jnp.float32) for level in _E2M1))
    values = jnp.ldexp(jnp.where(codes > 7, -magnitudes, magnitudes), exponents[..., None].astype(jnp.int32) - 127)
    return values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2).astype(jnp.bfloat16)  # Which is exact.

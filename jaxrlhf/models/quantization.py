"""8-bit and 4-bit codes for frozen [..., outputs, inputs] weights, each block scaled by its largest magnitude."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# NormalFloat4: quantiles of a normal distribution, with an exact zero (Dettmers et al., 2023, appendix E).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_NF4_BLOCK = 64


def quantize(weight: jax.Array, kind: str) -> tuple[jax.Array, jax.Array]:
    """Codes and scales. int8 has a scale for each row; nf4 has one for each 64 inputs, and two codes to a byte."""
    *leading, inputs = weight.shape
    block = inputs if kind == "int8" else math.gcd(inputs, _NF4_BLOCK)
    blocks = weight.astype(jnp.float32).reshape(*leading, -1, block)
    scales = jnp.abs(blocks).max(-1, keepdims=True)
    unit = (blocks / jnp.where(scales == 0, 1, scales)).reshape(weight.shape)
    if kind == "int8":
        return jnp.round(unit * 127).astype(jnp.int8), scales[..., 0] / 127
    midpoints = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
    nearest = jnp.searchsorted(midpoints, unit, method="compare_all").astype(jnp.uint8)
    return nearest[..., 0::2] << 4 | nearest[..., 1::2], scales[..., 0]


def dequantize(codes: jax.Array, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
    leading = codes.shape[:-1]
    if codes.dtype == jnp.int8:
        values = codes.astype(jnp.float32)
    else:
        # A tree of selects, as a table look-up is slow on TPUs.
        nibbles = jnp.stack([codes >> 4, codes & 15], axis=-1).astype(jnp.int32)
        values = jax.lax.select_n(nibbles, *(jnp.full(nibbles.shape, level) for level in NF4_LEVELS))
    blocks = values.reshape(*scales.shape, -1) * scales[..., None]
    return blocks.reshape(*leading, -1).astype(dtype)

"""Checksums of arrays, computed where the arrays are. They do not depend on how an array is split over devices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrlhf.runtime.host_memory import is_in_host_memory

_MOST_PARTS = 512  # More than any model has layers.
_POSITION_FACTOR = 0x9E3779B1
_HOST_BLOCK = 1 << 16


def checksums(array: Any, *, whole: bool = False) -> list[int]:
    """One for each index of a short first axis, so that a layer can be checked alone. Otherwise one for the array."""
    in_parts = not whole and array.ndim > 1 and array.shape[0] <= _MOST_PARTS
    if isinstance(array, np.ndarray):
        parts = array if in_parts else [array]
        return [_on_host(part.reshape(-1)) for part in parts]
    if is_in_host_memory(array):
        array = jax.device_put(array, array.sharding.with_memory_kind("device"))
    mesh = getattr(array.sharding, "mesh", None)
    return np.asarray(_program(mesh)(array, in_parts)).ravel().tolist()


@functools.cache
def _program(mesh: jax.sharding.Mesh | None) -> Any:
    replicated = NamedSharding(mesh, PartitionSpec()) if mesh else None
    return jax.jit(_sum_of_hashes, static_argnums=1, out_shardings=replicated)


def _sum_of_hashes(array: jax.Array, in_parts: bool) -> jax.Array:
    """Each number's bits are hashed with its position, invertibly, so one changed number always changes the sum.

    Checkpoints hold these sums, so the arithmetic must never change.
    """
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).astype(jnp.uint32)
    axes = tuple(range(1 if in_parts else 0, array.ndim))
    for axis in axes:
        stride = math.prod(array.shape[axis + 1 :]) * _POSITION_FACTOR % 2**32
        bits += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * np.uint32(stride)
    return _mixed(bits).sum(axes, dtype=jnp.uint32)


def _on_host(values: np.ndarray) -> int:
    """The same sum in NumPy, which needs no compilation for each shape, and little memory."""
    bits = values.view(f"uint{8 * values.itemsize}")
    total = 0
    for start in range(0, len(bits), _HOST_BLOCK):
        block = bits[start : start + _HOST_BLOCK]
        positions = np.arange(start, start + len(block)).astype(np.uint32)
        total += int(_mixed(block + positions * np.uint32(_POSITION_FACTOR)).sum(dtype=np.uint32))
    return total % 2**32


def _mixed(bits: Any) -> Any:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finaliser.
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits

"""Dense products, which the compiler's own kernels serve."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_FEW_TOKENS = 64


def project(x: jax.Array, weight: jax.Array, result_dtype: DTypeLike | None = None, *, arranged: bool) -> jax.Array:
    """[..., inputs] through an [outputs, inputs] weight, in the precision of `x`. See `Platform.arranges_products`."""
    weight = weight.astype(x.dtype)
    if arranged and x.size <= _FEW_TOKENS * x.shape[-1]:
        # Repacking the weight would take as long as so small a product.
        transposed = contract("oi,ti->ot", weight, x.reshape(-1, x.shape[-1]), result_dtype)
        return jax.lax.optimization_barrier(transposed).T.reshape(*x.shape[:-1], -1)
    y = contract("...i,oi->...o", x, weight, result_dtype)
    # The backward pass transposes this result's gradient, which is ten times slower if fused with making it.
    return jax.lax.optimization_barrier(y) if arranged else y


def contract(formula: str, a: jax.Array, b: jax.Array, result_dtype: DTypeLike | None = None) -> jax.Array:
    """An einsum in which float32 means float32. By default, accelerators round its inputs."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=result_dtype)


def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Pads the end of an axis with zeros, up to a multiple of a kernel's tile."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths)

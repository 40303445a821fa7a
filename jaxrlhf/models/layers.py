"""The pieces that decoders and encoders are built from.

A module is made with shapes and logical axes in place of arrays. `stack` is the leading shape of every weight: the
number of layers of one kind, which are held as one module and scanned, and `()` outside the layers.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxrlhf.kernels.products import project
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.quantization import dequantize, quantize
from jaxrlhf.runtime.mesh import Axes

Depth = tuple[int, ...]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def param(
    stack: Depth, shape: tuple[int, ...], axes: Axes, dtype: DTypeLike = jnp.float32, *, precise: bool = False
) -> nnx.Param:
    """A `precise` one keeps its dtype, whatever the precision of compute."""
    return nnx.Param(jax.ShapeDtypeStruct((*stack, *shape), dtype), axes=axes, precise=precise)


class Matrices(nnx.Module):
    """A [..., outputs, inputs] weight, which may be quantised, and may have a low-rank adapter."""

    def __init__(self, stack: Depth, shape: tuple[int, ...], axes: Axes, *, bias: bool = False) -> None:
        self.stack = stack
        self.shape = shape
        self.axes = axes
        self.weight = param(stack, shape, axes)
        self.bias = param(stack, shape[:-1], axes[:-1]) if bias else None
        self.quantized = False
        self.lora_scale = 0.0

    def add_lora(self, rank: int, scale: float) -> None:
        """Each expert has its own factors. As in PEFT, its gate and its other half share the first."""
        experts = self.axes.count("experts")
        first = (*self.shape[:experts], rank, self.shape[-1])
        self.lora_a = param(self.stack, first, (*self.axes[:experts], None, self.axes[-1]))
        self.lora_b = param(self.stack, (*self.shape[:-1], rank), (*self.axes[:-1], None))
        self.lora_scale = scale

    def quantize(self, kind: str) -> None:
        codes, scales = jax.eval_shape(lambda: quantize(jnp.zeros(self.shape), kind))
        del self.weight
        self.codes = param(self.stack, codes.shape, self.axes, codes.dtype, precise=True)
        self.scales = param(self.stack, scales.shape, self.axes, precise=True)
        self.quantized = True

    def expanded(self, dtype: DTypeLike) -> jax.Array:
        return dequantize(self.codes[...], self.scales[...], dtype) if self.quantized else self.weight[...]


class Linear(Matrices):
    def __init__(self, stack: Depth, outputs: int, inputs: int, axes: Axes, *, bias: bool = False) -> None:
        super().__init__(stack, (outputs, inputs), axes, bias=bias)
        self.arranged = False

    def __call__(self, x: jax.Array) -> jax.Array:
        through = functools.partial(project, arranged=self.arranged)
        if self.quantized:
            y = _project_codes(x, self.codes[...], self.scales[...], self.arranged)
        else:
            y = through(x, self.weight[...])
        if self.lora_scale:
            y += through(through(x, self.lora_a[...]) * self.lora_scale, self.lora_b[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


# Without the checkpoint, the backward pass would keep every layer's expanded weight.
@functools.partial(jax.checkpoint, static_argnums=3)
def _project_codes(x: jax.Array, codes: jax.Array, scales: jax.Array, arranged: bool) -> jax.Array:
    return project(x, dequantize(codes, scales, x.dtype), arranged=arranged)


class Embedding(nnx.Module):
    def __init__(self, rows: int, size: int, row_axis: str | None = None) -> None:
        self.weight = param((), (rows, size), (row_axis, "hidden"))

    def __call__(self, ids: jax.Array, dtype: DTypeLike) -> jax.Array:
        # Ids are checked on the host. Clipping serves unused slots, and spare rows that only the actor has.
        # They are flat, as the compiler cannot move the rows to devices along both the shards and the tokens.
        rows = jnp.take(self.weight[...], ids.ravel(), axis=0, mode="clip")
        return rows.astype(dtype).reshape(*ids.shape, -1)


class Norm(nnx.Module):
    """A norm over the last axis. If `size` is larger than that axis, the weight spans the last two axes."""

    def __init__(self, stack: Depth, size: int, architecture: Architecture) -> None:
        self.kind = architecture.norm
        self.eps = architecture.norm_eps
        self.weight = param(stack, (size,), (None,))
        if self.kind == "layer":
            self.bias = param(stack, (size,), (None,))

    def __call__(self, x: jax.Array) -> jax.Array:
        def rounded(weight: nnx.Param) -> jax.Array:
            # As a frozen copy holds it, so that actor and reference start out equal.
            values = weight[...].astype(x.dtype).astype(jnp.float32)
            return values if len(values) == x.shape[-1] else values.reshape(x.shape[-2:])

        y = (x[0] if len(x) == 1 else x).astype(jnp.float32)  # A leading 1 slows a CPU's sums of products sixfold.
        if self.kind.startswith("layer"):
            y -= y.mean(-1, keepdims=True)
        y = unit_rms(y, self.eps)
        weight = rounded(self.weight)
        if self.kind == "rms_plus_one":
            weight = 1 + weight
        y *= weight
        if self.kind == "layer":
            y += rounded(self.bias)
        return y.astype(x.dtype).reshape(x.shape)


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + eps)).astype(x.dtype)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies in float32, as bfloat16 would round the factor itself."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes [shards, tokens, ...] within each shard."""
    return jax.vmap(lambda packed, index: jnp.take(packed, index, axis=0, mode="clip"))(x, indices)

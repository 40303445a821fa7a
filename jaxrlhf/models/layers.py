"""The pieces that decoders and encoders are built from.

A module is made with shapes and logical axes in place of arrays. `stack` is the leading shape of every weight:
`(num_layers,)` inside the layers, which are held as one module and scanned, and `()` elsewhere.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.quantization import dequantize, quantize
from jaxrlhf.runtime.mesh import Axes

_FEW_TOKENS = 64

Stack = tuple[int, ...]

# Turns queries, keys and values, each [batch, tokens, heads, head_dim], into the heads' outputs and something to keep.
Attend = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def param(stack: Stack, shape: tuple[int, ...], axes: Axes, dtype: DTypeLike = jnp.float32) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct((*stack, *shape), dtype), axes=(None,) * len(stack) + axes)


class Linear(nnx.Module):
    """A linear layer with an [outputs, inputs] weight, which may be quantised and may have a low-rank adapter."""

    def __init__(self, stack: Stack, outputs: int, inputs: int, axes: Axes, *, bias: bool = False) -> None:
        self.stack, self.shape, self.axes = stack, (outputs, inputs), axes
        self.weight = param(stack, self.shape, axes)
        self.bias = param(stack, (outputs,), axes[:1]) if bias else None
        self.quantized = False
        self.lora_scale = 0.0
        self.arranged = False

    def quantize(self, kind: str) -> None:
        codes, scales = jax.eval_shape(lambda: quantize(jnp.zeros(self.shape), kind))
        del self.weight
        self.codes = param(self.stack, codes.shape, self.axes, codes.dtype)
        self.scales = param(self.stack, scales.shape, self.axes)
        self.quantized = True

    def add_lora(self, rank: int, scale: float) -> None:
        self.lora_a = param(self.stack, (rank, self.shape[1]), (None, self.axes[1]))
        self.lora_b = param(self.stack, (self.shape[0], rank), (self.axes[0], None))
        self.lora_scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        through = functools.partial(project, arranged=self.arranged)
        if self.quantized:
            y = _project_codes(x, self.codes[...], self.scales[...], self.arranged)
        else:
            y = through(x, self.weight[...])
        if self.lora_scale:
            y += through(through(x, self.lora_a[...]) * self.lora_scale, self.lora_b[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def project(x: jax.Array, weight: jax.Array, result_dtype: DTypeLike | None = None, *, arranged: bool) -> jax.Array:
    """[..., inputs] through an [outputs, inputs] weight, in the precision of `x`. See `Platform.arranges_products`."""
    weight = weight.astype(x.dtype)
    if arranged and x.size <= _FEW_TOKENS * x.shape[-1]:
        # Repacking the weight would take as long as so small a product.
        turned = jax.lax.optimization_barrier(contract("oi,ti->ot", weight, x.reshape(-1, x.shape[-1]), result_dtype))
        return turned.T.reshape(*x.shape[:-1], -1)
    y = contract("...i,oi->...o", x, weight, result_dtype)
    # The backward pass transposes this result's gradient, which is ten times slower if fused with making it.
    return jax.lax.optimization_barrier(y) if arranged else y


def contract(formula: str, a: jax.Array, b: jax.Array, result_dtype: DTypeLike | None = None) -> jax.Array:
    """An einsum in which float32 means float32. By default, accelerators round its inputs."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=result_dtype)


@functools.partial(jax.checkpoint, static_argnums=3)  # Or the backward pass would keep every layer's expanded weight.
def _project_codes(x: jax.Array, codes: jax.Array, scales: jax.Array, arranged: bool) -> jax.Array:
    return project(x, dequantize(codes, scales, x.dtype), arranged=arranged)


class Embedding(nnx.Module):
    def __init__(self, rows: int, size: int, row_axis: str | None = None) -> None:
        self.weight = param((), (rows, size), (row_axis, "hidden"))

    def __call__(self, ids: jax.Array, dtype: DTypeLike) -> jax.Array:
        # Ids are checked on the host. Clipping serves unused slots, and spare rows that only the actor has.
        return jnp.take(self.weight[...], ids, axis=0, mode="clip").astype(dtype)


class Norm(nnx.Module):
    def __init__(self, stack: Stack, size: int, architecture: Architecture) -> None:
        self.kind, self.eps = architecture.norm, architecture.norm_eps
        self.weight = param(stack, (size,), (None,))
        if self.kind == "layer":
            self.bias = param(stack, (size,), (None,))

    def __call__(self, x: jax.Array) -> jax.Array:
        def rounded(weight: nnx.Param) -> jax.Array:
            # As a frozen copy holds it, so that actor and reference start out equal.
            return weight[...].astype(x.dtype).astype(jnp.float32)

        y = (x[0] if len(x) == 1 else x).astype(jnp.float32)  # A leading 1 slows a CPU's sums of products sixfold.
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        y *= 1 + rounded(self.weight) if self.kind == "rms_plus_one" else rounded(self.weight)
        return (y + rounded(self.bias) if self.kind == "layer" else y).astype(x.dtype).reshape(x.shape)


class MLP(nnx.Module):
    def __init__(self, stack: Stack, architecture: Architecture) -> None:
        size, hidden, bias = architecture.mlp_size, architecture.hidden_size, architecture.mlp_bias
        self.activation, self.fused_gate = architecture.activation, architecture.fused_gate
        has_own_gate = architecture.gated_mlp and not self.fused_gate
        self.gate = Linear(stack, size, hidden, ("mlp", "hidden"), bias=bias) if has_own_gate else None
        self.up = Linear(stack, 2 * size if self.fused_gate else size, hidden, ("mlp", "hidden"), bias=bias)
        self.down = Linear(stack, hidden, size, ("hidden", "mlp"), bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        if self.fused_gate:
            gate, up = jnp.split(self.up(x), 2, axis=-1)
            return self.down(activate(gate) * up)
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))


class Attention(nnx.Module):
    """The projections around attention. The caller supplies attention itself, over packed rows or over a cache."""

    def __init__(self, stack: Stack, architecture: Architecture) -> None:
        self.architecture = a = architecture
        queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim

        def to_heads(size: int) -> Linear:
            return Linear(stack, size, a.hidden_size, ("heads", "hidden"), bias=a.qkv_bias)

        if a.qkv == "separate":
            self.query, self.key, self.value = to_heads(queries), to_heads(keys), to_heads(keys)
        else:
            self.qkv = to_heads(queries + 2 * keys)
        if a.qk_norm:
            self.query_norm, self.key_norm = Norm(stack, a.head_dim, a), Norm(stack, a.head_dim, a)
        self.output = Linear(stack, a.hidden_size, queries, ("hidden", "heads"), bias=a.output_bias)

    def __call__(self, x: jax.Array, rotation: jax.Array | None, attend: Attend) -> tuple[jax.Array, Any]:
        a = self.architecture
        query, key, value = (part.reshape(*x.shape[:2], -1, a.head_dim) for part in self._project(x))
        if a.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if rotation is not None:
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        heads, kept = attend(query * (a.attention_scale or a.head_dim**-0.5), key, value)
        return self.output(heads.reshape(*x.shape[:2], -1)), kept

    def _project(self, x: jax.Array) -> list[jax.Array]:
        a = self.architecture
        if a.qkv == "separate":
            return [self.query(x), self.key(x), self.value(x)]
        if a.qkv == "grouped":
            groups = self.qkv(x).reshape(*x.shape[:2], a.num_kv_heads, -1, a.head_dim)
            return [groups[..., :-2, :], groups[..., -2, :], groups[..., -1, :]]
        queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
        return jnp.split(self.qkv(x), [queries, queries + keys], axis=-1)


def _rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """Turns feature i and feature i + head_dim / 2 as a pair. `rotation` is cosines and sines, stacked."""
    cos, sin = rotation[..., None, :]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def softcap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)

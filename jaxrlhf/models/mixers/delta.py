"""The projections, convolution and gates around the gated delta rule (Yang et al., 2025)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS, Depth, Linear, Norm, param
from jaxrlhf.models.mixers.backend import AttentionBackend
from jaxrlhf.models.mixers.delta_rule import DeltaInputs


class Delta(nnx.Module):
    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        spec = architecture.delta
        hidden = architecture.hidden_size
        assert spec
        self.spec = spec
        self.activation = architecture.activation
        values = spec.value_heads * spec.value_dim

        def to_heads(size: int) -> Linear:
            return Linear(stack, size, hidden, ("heads", "hidden"))

        if spec.fused:
            self.qkv_gate = to_heads(spec.channels + values)
            self.beta_step = to_heads(2 * spec.value_heads)
        else:
            self.qkv = to_heads(spec.channels)
            self.gate = to_heads(values)
            self.beta = to_heads(spec.value_heads)
            self.step = to_heads(spec.value_heads)
        self.convolution = param(stack, (spec.channels, 1, spec.kernel), ("heads", None, None))
        self.step_bias = param(stack, (spec.value_heads,), (None,), precise=True)
        self.log_rate = param(stack, (spec.value_heads,), (None,), precise=True)
        self.norm = Norm(stack, spec.value_dim, dataclasses.replace(architecture, norm="rms"))
        self.output = Linear(stack, hidden, values, ("hidden", "heads"))

    def __call__(self, x: jax.Array, backend: AttentionBackend) -> jax.Array:
        spec = self.spec
        taps = self.convolution[...][:, 0].T.astype(jnp.float32)
        qkv, gate, beta, step = self._project(x)
        # Flat, as a leading 1 slows a CPU's sums for the taps' gradient.
        recent = [part.reshape(-1, spec.channels) for part in backend.recent(qkv, spec.kernel)]
        mixed = ACTIVATIONS[self.activation](sum(map(jnp.multiply, taps, recent), jnp.zeros(())))
        key_size = spec.key_heads * spec.key_dim
        query, key, value = jnp.split(mixed, [key_size, 2 * key_size], axis=-1)

        def unit_heads(part: jax.Array) -> jax.Array:
            part = part.reshape(*x.shape[:2], spec.key_heads, -1)
            part *= jax.lax.rsqrt(jnp.square(part).sum(-1, keepdims=True) + 1e-6)
            return part.repeat(spec.value_heads // spec.key_heads, axis=2)

        value = value.reshape(*x.shape[:2], spec.value_heads, -1)
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step + self.step_bias[...])
        beta = jax.nn.sigmoid(beta.astype(jnp.float32))
        read = backend.recur(
            DeltaInputs(unit_heads(query) * spec.key_dim**-0.5, unit_heads(key), value, log_decay, beta)
        )
        gated = self.norm(read.astype(x.dtype)) * ACTIVATIONS[spec.gate_activation](gate.reshape(value.shape))
        return self.output(gated.reshape(*x.shape[:2], -1))

    def _project(self, x: jax.Array) -> list[jax.Array]:
        """The convolution's inputs, the output's gate, and what beta and the decay are made from."""
        spec = self.spec
        if not spec.fused:
            return [self.qkv(x), self.gate(x), self.beta(x), self.step(x)]

        def ungrouped(fused: jax.Array, cuts: int | list[int]) -> list[jax.Array]:
            groups = fused.reshape(*x.shape[:2], spec.key_heads, -1)
            return [part.reshape(*x.shape[:2], -1) for part in jnp.split(groups, cuts, axis=-1)]

        *qkv, gate = ungrouped(self.qkv_gate(x), [spec.key_dim, 2 * spec.key_dim, spec.channels // spec.key_heads])
        return [jnp.concatenate(qkv, axis=-1), gate, *ungrouped(self.beta_step(x), 2)]

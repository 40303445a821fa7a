"""The MLP."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS, Depth, Linear


class MLP(nnx.Module):
    def __init__(self, stack: Depth, size: int, architecture: Architecture) -> None:
        hidden = architecture.hidden_size
        bias = architecture.mlp_bias
        self.activation = architecture.activation
        self.fused_gate = architecture.fused_gate
        has_own_gate = architecture.gated_mlp and not self.fused_gate
        self.gate = Linear(stack, size, hidden, ("mlp", "hidden"), bias=bias) if has_own_gate else None
        self.up = Linear(stack, 2 * size if self.fused_gate else size, hidden, ("mlp", "hidden"), bias=bias)
        self.down = Linear(stack, hidden, size, ("hidden", "mlp"), bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        if self.fused_gate:
            gate, up = jnp.split(self.up(x), 2, axis=-1)
            return self.down(activate(gate) * up)
        if self.gate is None:
            return self.down(activate(self.up(x)))
        return self.down(activate(self.gate(x)) * self.up(x))

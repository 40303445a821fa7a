"""Qwen4's residual streams, which lie side by side along the last axis (hyper-connections; Zhu et al., 2025)."""

import jax
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import Depth, Linear, Norm


class StreamGates(nnx.Module):
    """Between the streams and one sublayer. After the last layer, they are only read."""

    def __init__(self, stack: Depth, a: Architecture, *, writes: bool = True) -> None:
        assert a.streams
        self.count, rank = a.streams
        self.norm = Norm(stack, a.residual_size, a)
        self.down = Linear(stack, rank, a.residual_size, (None, "hidden"))
        self.up = Linear(stack, a.residual_size, rank, ("hidden", None))
        self.write = Linear(stack, self.count, a.residual_size, (None, "hidden")) if writes else None

    def read(self, x: jax.Array) -> jax.Array:
        """A gated mean of the normed streams."""
        normed = self._normed(x)
        gates = jax.nn.sigmoid(self.up(jax.nn.silu(self.down(normed) / self.count)))
        return self._apart(gates * normed).mean(-2)

    def add(self, x: jax.Array, change: jax.Array) -> jax.Array:
        """Each stream takes its own share of the sublayer's output."""
        assert self.write is not None
        shares = 2 * jax.nn.sigmoid(self.write(self._normed(x)) / self.count)
        return x + (shares[..., None] * change[..., None, :]).reshape(x.shape)

    def _normed(self, x: jax.Array) -> jax.Array:
        return self.norm(self._apart(x)).reshape(x.shape)

    def _apart(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.count, -1)

"""Qwen4's indexer: the queries and keys by which a token selects groups of keys for its attention."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import Depth, Linear, Norm
from jaxrlhf.models.mixers.attention import Positions, rotate
from jaxrlhf.models.mixers.backend import AttentionBackend, Index


class Indexer(nnx.Module):
    """It gets no gradient, as only the order of its scores counts."""

    def __init__(self, stack: Depth, a: Architecture) -> None:
        assert a.selection
        spec = a.selection
        self.spec = spec
        self.projection = Linear(stack, (spec.heads + 1) * spec.head_dim, a.hidden_size, (None, "hidden"))
        self.query_norm = Norm(stack, spec.head_dim, a)
        self.key_norm = Norm(stack, spec.head_dim, a)

    def __call__(self, x: jax.Array, positions: Positions, backend: AttentionBackend) -> Index:
        assert positions.rotation is not None and positions.group_rotation is not None
        heads = self.projection(x).reshape(*x.shape[:2], -1, self.spec.head_dim)
        query = rotate(self.query_norm(heads[:, :, :-1]), positions.rotation, interleaved=False)
        group = jnp.stack(backend.recent(heads[:, :, -1], self.spec.group), axis=2)
        key = rotate(self.key_norm(group.mean(2, keepdims=True)), positions.group_rotation, interleaved=False)
        return jax.lax.stop_gradient(Index(query, key[:, :, 0]))

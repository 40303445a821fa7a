"""Gemma 4's per-layer embeddings: a narrow one of each token for each layer, which that layer mixes in."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS, Depth, Embedding, Linear, Norm, scaled


class LayerEmbeddings(nnx.Module):
    def __init__(self, a: Architecture) -> None:
        assert a.layer_embeddings
        rows, self.size = a.layer_embeddings
        self.table = Embedding(rows, a.num_layers * self.size, "vocab")
        self.projection = Linear((), a.num_layers * self.size, a.hidden_size, (None, "hidden"))
        self.norm = Norm((), self.size, a)

    def __call__(self, token_ids: jax.Array, embedded: jax.Array) -> jax.Array:
        """Each layer's embedding of each token, as [layers, shards, tokens, size]."""
        shape = (*token_ids.shape, -1, self.size)
        own = scaled(self.table(token_ids, embedded.dtype), self.size**0.5).reshape(shape)
        projected = self.norm(scaled(self.projection(embedded), embedded.shape[-1] ** -0.5).reshape(shape))
        return jnp.moveaxis(scaled(own + projected, 0.5**0.5), 2, 0)


class EmbeddingMixIn(nnx.Module):
    def __init__(self, stack: Depth, a: Architecture) -> None:
        assert a.layer_embeddings
        self.activation = a.activation
        size = a.layer_embeddings[1]
        self.gate = Linear(stack, size, a.hidden_size, (None, "hidden"))
        self.output = Linear(stack, a.hidden_size, size, ("hidden", None))
        self.norm = Norm(stack, a.hidden_size, a)

    def __call__(self, x: jax.Array, embedding: jax.Array) -> jax.Array:
        return self.norm(self.output(ACTIVATIONS[self.activation](self.gate(x)) * embedding))

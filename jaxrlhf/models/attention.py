"""Attention over packed rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf.data.packing import Batch
from jaxrlhf.models.layers import softcap
from jaxrlhf.runtime.mesh import constrain


@dataclass(frozen=True)
class Pattern:
    """Which tokens of its own segment a token sees, and the cap on its scores."""

    causal: bool = True
    window: int | None = None
    softcap: float | None = None

    def mask(self, segment_ids: jax.Array) -> jax.Array:
        """[rows, length] segment ids to a [rows, queries, keys] mask. Unused cells see each other, and stay finite."""
        cells = jnp.arange(segment_ids.shape[-1])
        distance = cells[:, None] - cells[None, :]
        mask = segment_ids[:, :, None] == segment_ids[:, None, :]
        if self.causal:
            mask &= distance >= 0
        return mask if self.window is None else mask & (distance < self.window)


def masked_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, cap: float | None
) -> jax.Array:
    """Grouped-query attention on [batch, heads, length, head_dim], under a [batch, queries, keys] mask."""
    batch, _, length, head_dim = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, length, head_dim)
    scores = softcap(jnp.einsum("bhgqd,bhkd->bhgqk", grouped, key, preferred_element_type=jnp.float32), cap)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min), axis=-1)
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value).reshape(query.shape)


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes [shards, tokens, ...] within each shard."""
    return jax.vmap(lambda line, index: jnp.take(line, index, axis=0, mode="clip"))(x, indices)


def packed_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, batch: Batch, pattern: Pattern, mesh: Mesh
) -> jax.Array:
    """Gathers [shards, tokens, heads, head_dim] into the batch's rows, attends, and gathers the result back."""
    shards, _, length = batch.segment_ids.shape

    def into_rows(x: jax.Array) -> jax.Array:
        rows = take_tokens(x, batch.cell_tokens).reshape(-1, length, *x.shape[2:]).swapaxes(1, 2)
        return constrain(rows, mesh, "batch", "heads")

    mask = pattern.mask(batch.segment_ids.reshape(-1, length))
    rows = masked_attention(into_rows(query), into_rows(key), into_rows(value), mask, pattern.softcap)
    return take_tokens(rows.swapaxes(1, 2).reshape(shards, -1, *query.shape[2:]), batch.token_cells)

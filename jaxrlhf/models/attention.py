"""Attention for the packed batch format."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import line_is_cheaper
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.kernels import Pattern, kernel_function, masked_attention
from jaxrlhf.runtime.mesh import constrain, sharding

_BLOCK = 128


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes [shards, tokens, ...] within each shard."""
    return jax.vmap(lambda line, index: jnp.take(line, index, axis=0, mode="clip"))(x, indices)


def packed_attention(batch: Microbatch, pattern: Pattern, compute: Compute) -> Callable[..., jax.Array]:
    """A function from queries, keys and values to the heads' outputs, all [shards, tokens, heads, head_dim]."""
    if compute.kernel == "plain" and line_is_cheaper(batch.token_ids.shape[1], *batch.segment_ids.shape[1:]):
        return functools.partial(_along_the_line, _line_mask(batch, pattern), pattern, compute.mesh)
    return functools.partial(_in_rows, batch, pattern, compute)


def _in_rows(batch: Microbatch, pattern: Pattern, compute: Compute, *qkv: jax.Array) -> jax.Array:
    """Gathers the tokens into the batch's rows, attends, and gathers the result back."""
    mesh, (shards, _, length) = compute.mesh, batch.segment_ids.shape

    def into_rows(x: jax.Array) -> jax.Array:
        rows = take_tokens(x, batch.cell_indices).reshape(-1, length, *x.shape[2:]).swapaxes(1, 2)
        return constrain(rows, mesh, "batch", "heads")

    query, key, value = map(into_rows, qkv)
    segment_ids = batch.segment_ids.reshape(-1, length)
    attend = kernel_function(compute.kernel, pattern, compute.platform)
    if compute.kernel != "plain":
        # The compiler cannot split a fused kernel. Heads are split only where the key heads are, to keep groups whole.
        heads, rows = sharding(mesh, key.shape, ("batch", "heads")).spec, sharding(mesh, key.shape, ("batch",)).spec
        attend = jax.shard_map(attend, mesh=mesh, in_specs=(heads,) * 3 + (rows,), out_specs=heads, check_vma=False)
    cells = attend(query, key, value, segment_ids).swapaxes(1, 2).reshape(shards, -1, *qkv[0].shape[2:])
    return take_tokens(cells, batch.token_cell_indices)


def _along_the_line(mask: jax.Array, pattern: Pattern, mesh: Mesh, *qkv: jax.Array) -> jax.Array:
    """Attends among the distinct tokens, so a shared prompt counts once. Only the plain kernel takes such a mask."""
    query, key, value = (constrain(x.swapaxes(1, 2), mesh, "batch", "heads") for x in qkv)
    tokens = mask.shape[1]
    blocks = min(max(tokens // _BLOCK, 1), 4) if pattern.causal else 1
    parts = []
    for block in range(blocks):  # A token stands after all that it sees, so later keys can be left out.
        start, end = tokens * block // blocks, tokens * (block + 1) // blocks
        arrays = (query[:, :, start:end], key[:, :, :end], value[:, :, :end], mask[:, start:end, :end])
        parts.append(masked_attention(*arrays, pattern.softcap))
    return jnp.concatenate(parts, axis=2).swapaxes(1, 2)


def _line_mask(batch: Microbatch, pattern: Pattern) -> jax.Array:
    """[shards, tokens, tokens]: each token sees the tokens whose cells its own cell sees."""

    def of_shard(segment_ids: jax.Array, cell_indices: jax.Array, token_cell_indices: jax.Array) -> jax.Array:
        tokens, (row, column) = len(token_cell_indices), jnp.divmod(token_cell_indices, segment_ids.shape[1])
        seen = jnp.where(pattern.mask(segment_ids)[row, column], cell_indices[row], tokens)
        return jnp.zeros((tokens, tokens), bool).at[jnp.arange(tokens)[:, None], seen].set(True, mode="drop")

    return jax.vmap(of_shard)(batch.segment_ids, batch.cell_indices, batch.token_cell_indices)

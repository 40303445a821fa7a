"""Attention for the packed batch format."""

import jax
from jax.sharding import Mesh

from jaxrlhf.data.packing import Batch
from jaxrlhf.models.kernels import Pattern, kernel_function
from jaxrlhf.runtime.mesh import constrain, platform, sharding


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes [shards, tokens, ...] within each shard."""
    return jax.vmap(lambda line, index: jax.numpy.take(line, index, axis=0, mode="clip"))(x, indices)


def packed_attention(qkv: tuple[jax.Array, ...], batch: Batch, pattern: Pattern, kernel: str, mesh: Mesh) -> jax.Array:
    """Gathers [shards, tokens, heads, head_dim] into the batch's rows, attends, and gathers the result back."""
    shards, _, length = batch.segment_ids.shape

    def into_rows(x: jax.Array) -> jax.Array:
        rows = take_tokens(x, batch.cell_tokens).reshape(-1, length, *x.shape[2:]).swapaxes(1, 2)
        return constrain(rows, mesh, "batch", "heads")

    query, key, value = map(into_rows, qkv)
    segment_ids = batch.segment_ids.reshape(-1, length)
    attend = kernel_function(kernel, pattern, platform(mesh))
    if kernel != "plain":
        # The compiler cannot split a fused kernel. Heads are split only where the key heads are, to keep groups whole.
        heads, rows = sharding(mesh, key.shape, ("batch", "heads")).spec, sharding(mesh, key.shape, ("batch",)).spec
        attend = jax.shard_map(attend, mesh=mesh, in_specs=(heads,) * 3 + (rows,), out_specs=heads, check_vma=False)
    cells = attend(query, key, value, segment_ids).swapaxes(1, 2).reshape(shards, -1, *qkv[0].shape[2:])
    return take_tokens(cells, batch.token_cells)

"""Attention for the packed batch format."""

import jax
import jax.numpy as jnp

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.kernels import kernel_function
from jaxrlhf.models.patterns import Pattern
from jaxrlhf.runtime.mesh import sharding


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes [shards, tokens, ...] within each shard."""
    return jax.vmap(lambda line, index: jnp.take(line, index, axis=0, mode="clip"))(x, indices)


def packed_attention(batch: Microbatch, pattern: Pattern, compute: Compute, *qkv: jax.Array) -> jax.Array:
    """From queries, keys and values to the heads' outputs, all [shards, tokens, heads, head_dim]."""
    attend, mesh, shape = kernel_function(compute.kernel, pattern, compute.platform), compute.mesh, qkv[1].shape

    def on_device(*arrays: jax.Array) -> jax.Array:
        return jnp.stack([attend(*line) for line in zip(*arrays, strict=True)])

    # Each device loops over its own blocks. Heads are split only where the key heads are, to keep groups whole.
    heads, lines = sharding(mesh, shape, ("batch", None, "heads")).spec, sharding(mesh, shape, ("batch",)).spec
    on_all = jax.shard_map(on_device, mesh=mesh, in_specs=(heads,) * 3 + (lines,) * 2, out_specs=heads, check_vma=False)
    with jax.named_scope("attention"):
        return on_all(*qkv, batch.positions, batch.subtree_ends)

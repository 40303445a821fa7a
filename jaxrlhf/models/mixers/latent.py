"""Multi-head latent attention (DeepSeek-AI, 2024): every head's keys and values come from one short vector."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.kernels.products import contract, padded
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import Depth, Linear, Norm, scaled
from jaxrlhf.models.mixers.attention import Positions, rotate
from jaxrlhf.models.mixers.backend import AttentionBackend, Heads

_NORM_EPS = 1e-6  # Transformers does not give these two norms the model's own.


class LatentAttention(nnx.Module):
    """A query or key has a plain part and then a rotary one. The keys' rotary part is the same for all heads."""

    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        self.architecture = architecture
        a = architecture
        spec = a.latent
        assert spec
        self.spec = spec
        self.plain_dim = a.head_dim - spec.rotary_dim
        for_norms = dataclasses.replace(a, norm_eps=_NORM_EPS)

        def to_heads(size: int, inputs: int) -> Linear:
            return Linear(stack, a.num_heads * size, inputs, ("heads", "hidden"))

        if spec.query_rank:
            self.query_down = Linear(stack, spec.query_rank, a.hidden_size, (None, "hidden"), bias=a.qkv_bias)
            self.query_norm = Norm(stack, spec.query_rank, for_norms)
            self.query_up = to_heads(a.head_dim, spec.query_rank)
        else:
            self.query = to_heads(a.head_dim, a.hidden_size)
        self.down = Linear(stack, spec.rank + spec.rotary_dim, a.hidden_size, (None, "hidden"), bias=a.qkv_bias)
        self.norm = Norm(stack, spec.rank, for_norms)
        self.up = to_heads(self.plain_dim + spec.value_dim, spec.rank)
        self.output = Linear(
            stack, a.hidden_size, a.num_heads * spec.value_dim, ("hidden", "heads"), bias=a.output_bias
        )

    def __call__(
        self, x: jax.Array, positions: Positions, distances: jax.Array | None, backend: AttentionBackend
    ) -> jax.Array:
        a = self.architecture
        assert positions.rotation is not None and a.attention_scale
        query = self.query_up(self.query_norm(self.query_down(x))) if self.spec.query_rank else self.query(x)
        query = scaled(query, a.attention_scale).reshape(*x.shape[:2], a.num_heads, -1)
        query, rotary_query = jnp.split(query, [self.plain_dim], axis=-1)
        latent, rotary_key = jnp.split(self.down(x), [self.spec.rank], axis=-1)
        rotary_query = rotate(rotary_query, positions.rotation, a.interleaved_rope)
        rotary_key = rotate(rotary_key[:, :, None], positions.rotation, a.interleaved_rope)
        attend = self._attend_to_latent if backend.has_cache else self._attend_to_heads
        outputs = attend(query, rotary_query, self.norm(latent), rotary_key, backend)
        return self.output(outputs.reshape(*x.shape[:2], -1))

    def _attend_to_heads(
        self,
        query: jax.Array,
        rotary_query: jax.Array,
        latent: jax.Array,
        rotary_key: jax.Array,
        backend: AttentionBackend,
    ) -> jax.Array:
        """Expands the latent to every head, which takes the least arithmetic. Kernels need one width for all three."""
        key, value = jnp.split(self.up(latent).reshape(*query.shape[:3], -1), [self.plain_dim], axis=-1)
        query = jnp.concatenate([query, rotary_query], axis=-1)
        key = jnp.concatenate([key, jnp.broadcast_to(rotary_key, rotary_query.shape)], axis=-1)
        query, key, value = (padded(part, -1, self.architecture.kernel_head_dim) for part in (query, key, value))
        return backend.attend(Heads(query, key, value))[..., : self.spec.value_dim]

    def _attend_to_latent(
        self,
        query: jax.Array,
        rotary_query: jax.Array,
        latent: jax.Array,
        rotary_key: jax.Array,
        backend: AttentionBackend,
    ) -> jax.Array:
        """`up` is applied to the queries and to the outputs, so the cache needs only the latent and the rotary key.

        An adapter's factors stay apart, since in bfloat16 a small change would be lost in the sum with the weight.
        """
        up = self.up
        dtype = query.dtype

        def halves(weight: jax.Array) -> list[jax.Array]:
            by_head = weight.astype(dtype).reshape(self.architecture.num_heads, -1, weight.shape[-1])
            return jnp.split(by_head, [self.plain_dim], axis=1)

        to_keys, to_values = halves(up.expanded(dtype))
        absorbed = contract("sthd,hdr->sthr", query, to_keys)
        if up.lora_scale:
            to_rank = (up.lora_a[...] * up.lora_scale).astype(dtype)
            rank_to_keys, rank_to_values = halves(up.lora_b[...])
            absorbed += contract("sthl,lr->sthr", contract("sthd,hdl->sthl", query, rank_to_keys), to_rank)
        query = jnp.concatenate([absorbed, rotary_query], axis=-1)
        key = jnp.concatenate([latent[:, :, None], rotary_key], axis=-1)
        read = backend.attend(Heads(query, key))[..., : self.spec.rank]
        outputs = contract("sthr,hdr->sthd", read, to_values)
        if up.lora_scale:
            outputs += contract("sthl,hdl->sthd", contract("sthr,lr->sthl", read, to_rank), rank_to_values)
        return outputs

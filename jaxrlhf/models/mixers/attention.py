"""The projections around attention, and rotary positions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture, Rope
from jaxrlhf.models.layers import Depth, Linear, Norm, param, unit_rms
from jaxrlhf.models.mixers.backend import AttentionBackend, Distances, Heads


class Positions(NamedTuple):
    """Where the tokens stand, as one kind of layer takes it."""

    rotation: jax.Array | None  # RoPE's cosines and sines: [2, shards, tokens, pairs].
    query_gain: jax.Array | None  # [shards, tokens]
    group_rotation: jax.Array | None = None  # For an indexer: at the start of the group that the token would end.

    @classmethod
    def of(cls, positions: jax.Array, a: Architecture, sliding: bool) -> "Positions":
        rotation = gain = group_rotation = None
        rope = a.sliding_rope if sliding and a.sliding_rope else a.rope
        if rope:
            rotation = _rotation(rope, positions)
            if a.selection:
                group_rotation = _rotation(rope, positions + 1 - a.selection.group)
        if a.query_growth:
            slope, period = a.query_growth
            gain = 1 + slope * jnp.log1p(positions // period)
        return cls(rotation, gain, group_rotation)


class Attention(nnx.Module):
    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        self.architecture = architecture
        a = architecture
        queries = a.num_heads * a.head_dim
        keys = a.num_kv_heads * a.head_dim

        def to_heads(size: int) -> Linear:
            return Linear(stack, size, a.hidden_size, ("heads", "hidden"), bias=a.qkv_bias)

        def norm(size: int) -> Norm | None:
            if not a.qk_norm:
                return None
            return Norm(stack, a.head_dim if a.qk_norm == "head" else size, a)

        if a.qkv == "separate":
            self.query = to_heads(2 * queries if a.output_gate else queries)
            self.key = None if a.reuses_keys else to_heads(keys)
            self.value = None if a.reuses_keys or a.keys_as_values else to_heads(keys)
        else:
            self.qkv = to_heads(queries + 2 * keys)
        self.query_norm = norm(queries)
        self.key_norm = None if a.reuses_keys else norm(keys)
        self.sinks = param(stack, (a.num_heads,), (None,)) if a.sinks else None
        self.output = Linear(stack, a.hidden_size, queries, ("hidden", "heads"), bias=a.output_bias)

    def __call__(
        self, x: jax.Array, positions: Positions, distances: jax.Array | None, backend: AttentionBackend
    ) -> jax.Array:
        """`distances` are the embeddings of relative positions, where the model has those."""
        a = self.architecture
        query, *keys_and_values = self._project(x)
        scale = a.attention_scale or a.head_dim**-0.5
        if a.output_gate:
            query, gate = jnp.split(query.reshape(*x.shape[:2], a.num_heads, -1), 2, axis=-1)
        query = self._normed_and_rotated(query, self.query_norm, positions) * scale
        if positions.query_gain is not None:
            query = (query * positions.query_gain[..., None, None]).astype(x.dtype)
        heads = Heads(query, sinks=None if self.sinks is None else self.sinks[...].astype(jnp.float32))
        if keys_and_values:
            key = self._normed_and_rotated(keys_and_values[0], self.key_norm, positions)
            value = self._split(keys_and_values[1])
            if a.value_norm:
                value = unit_rms(value, a.norm_eps)
            heads = heads._replace(key=key, value=value)
        if distances is not None:
            query, key, _ = (self._split(part)[0] for part in self._project(distances[None]))
            heads = heads._replace(distances=Distances(query * scale, key))
        outputs = backend.attend(heads)
        if a.output_gate:
            outputs *= jax.nn.sigmoid(gate)
        return self.output(outputs.reshape(*x.shape[:2], -1))

    def _project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, and then keys and values if the layer has its own."""
        a = self.architecture
        if a.qkv == "separate":
            query = self.query(x)
            if self.key is None:
                return [query]
            key = self.key(x)
            value = key if self.value is None else self.value(x)
            return [query, key, value]
        if a.qkv == "grouped":
            groups = self.qkv(x).reshape(*x.shape[:2], a.num_kv_heads, -1, a.head_dim)
            return [groups[..., :-2, :], groups[..., -2, :], groups[..., -1, :]]
        if a.qkv == "quarters":
            query, value, key = jnp.split(self.qkv(x).reshape(*x.shape[:2], 4, -1), 3, axis=-1)
            return [query, key, value]
        queries = a.num_heads * a.head_dim
        keys = a.num_kv_heads * a.head_dim
        return jnp.split(self.qkv(x), [queries, queries + keys], axis=-1)

    def _split(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self.architecture.head_dim)

    def _normed_and_rotated(self, x: jax.Array, norm: Norm | None, positions: Positions) -> jax.Array:
        """Queries or keys, split into heads, with their norm and RoPE applied."""
        a = self.architecture
        if norm is not None:
            x = norm(self._split(x) if a.qk_norm == "head" else x)
        x = self._split(x)
        return x if positions.rotation is None else rotate(x, positions.rotation, a.interleaved_rope)


def _rotation(rope: Rope, positions: jax.Array) -> jax.Array:
    angles = positions[..., None] * jnp.array(rope.frequencies, jnp.float32)
    return rope.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: jax.Array, rotation: jax.Array, interleaved: bool) -> jax.Array:
    """Applies RoPE. Interleaved pairs come out in two halves, in queries and keys alike, so no score changes."""
    cos, sin = rotation[..., None, :]
    rotary, rest = jnp.split(x.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
    if interleaved:
        first = rotary[..., 0::2]
        second = rotary[..., 1::2]
    else:
        first, second = jnp.split(rotary, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)

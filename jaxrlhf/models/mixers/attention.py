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
        if rope := a.sliding_rope if sliding and a.sliding_rope else a.rope:
            rotation = _rotation(rope, positions)
            if a.selection:
                group_rotation = _rotation(rope, positions + 1 - a.selection.group)
        if a.query_growth:
            gain = 1 + a.query_growth[0] * jnp.log1p(positions // a.query_growth[1])
        return cls(rotation, gain, group_rotation)


class Attention(nnx.Module):
    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        self.architecture = a = architecture
        queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim

        def to_heads(size: int) -> Linear:
            return Linear(stack, size, a.hidden_size, ("heads", "hidden"), bias=a.qkv_bias)

        def norm(size: int) -> Norm | None:
            return Norm(stack, a.head_dim if a.qk_norm == "head" else size, a) if a.qk_norm else None

        if a.qkv == "separate":
            self.query = to_heads(queries * (1 + a.output_gate))
            self.key = None if a.reuses_keys else to_heads(keys)
            self.value = None if a.reuses_keys or a.keys_as_values else to_heads(keys)
        else:
            self.qkv = to_heads(queries + 2 * keys)
        self.query_norm, self.key_norm = norm(queries), None if a.reuses_keys else norm(keys)
        self.sinks = param(stack, (a.num_heads,), (None,)) if a.sinks else None
        self.output = Linear(stack, a.hidden_size, queries, ("hidden", "heads"), bias=a.output_bias)

    def __call__(
        self, x: jax.Array, positions: Positions, distances: jax.Array | None, backend: AttentionBackend
    ) -> jax.Array:
        """`distances` are the embeddings of relative positions, where the model has those."""
        a, (query, *keys_and_values) = self.architecture, self._project(x)
        scale = a.attention_scale or a.head_dim**-0.5
        if a.output_gate:
            query, gate = jnp.split(query.reshape(*x.shape[:2], a.num_heads, -1), 2, axis=-1)
        query = self._placed(query, self.query_norm, positions) * scale
        if positions.query_gain is not None:
            query = (query * positions.query_gain[..., None, None]).astype(x.dtype)
        heads = Heads(query, sinks=None if self.sinks is None else self.sinks[...].astype(jnp.float32))
        if keys_and_values:
            key, value = self._placed(keys_and_values[0], self.key_norm, positions), self._split(keys_and_values[1])
            heads = heads._replace(key=key, value=unit_rms(value, a.norm_eps) if a.value_norm else value)
        if distances is not None:
            query, key, _ = (self._split(part)[0] for part in self._project(distances[None]))
            heads = heads._replace(distances=Distances(query * scale, key))
        outputs = backend.attend(heads)
        return self.output((outputs * jax.nn.sigmoid(gate) if a.output_gate else outputs).reshape(*x.shape[:2], -1))

    def _project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, and then keys and values if the layer has its own."""
        a = self.architecture
        if a.qkv == "separate" and self.key is None:
            return [self.query(x)]
        if a.qkv == "separate" and self.key is not None:
            return [self.query(x), key := self.key(x), key if self.value is None else self.value(x)]
        if a.qkv == "grouped":
            groups = self.qkv(x).reshape(*x.shape[:2], a.num_kv_heads, -1, a.head_dim)
            return [groups[..., :-2, :], groups[..., -2, :], groups[..., -1, :]]
        if a.qkv == "quarters":
            query, value, key = jnp.split(self.qkv(x).reshape(*x.shape[:2], 4, -1), 3, axis=-1)
            return [query, key, value]
        queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
        return jnp.split(self.qkv(x), [queries, queries + keys], axis=-1)

    def _split(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self.architecture.head_dim)

    def _placed(self, x: jax.Array, norm: Norm | None, positions: Positions) -> jax.Array:
        """Queries or keys in heads, normed and turned."""
        a = self.architecture
        if norm is not None:
            x = norm(self._split(x) if a.qk_norm == "head" else x)
        x = self._split(x)
        return x if positions.rotation is None else rotate(x, positions.rotation, a.interleaved_rope)


def _rotation(rope: Rope, positions: jax.Array) -> jax.Array:
    angles = positions[..., None] * jnp.array(rope.frequencies, jnp.float32)
    return rope.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: jax.Array, rotation: jax.Array, interleaved: bool) -> jax.Array:
    """Interleaved pairs come out apart too. Queries and keys are reordered alike, so no score changes."""
    cos, sin = rotation[..., None, :]
    turned, rest = jnp.split(x.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
    first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)

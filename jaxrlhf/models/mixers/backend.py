"""How a layer's mixer reaches the other tokens, in a packed sequence or in a sampler's cache."""

from typing import ClassVar, NamedTuple, Protocol

import jax

from jaxrlhf.models.mixers.delta_rule import DeltaInputs


class Distances(NamedTuple):
    """The queries and keys of relative positions, each [distances, heads, head_dim]."""

    query: jax.Array
    key: jax.Array


class Heads(NamedTuple):
    """Each [shards, tokens, heads, head_dim]. The queries are scaled. Without keys, an earlier layer's are used."""

    query: jax.Array
    key: jax.Array | None = None
    value: jax.Array | None = None
    sinks: jax.Array | None = None  # [heads]
    distances: Distances | None = None


class Index(NamedTuple):
    """What an indexer gives."""

    query: jax.Array  # [shards, tokens, heads, head_dim]
    key: jax.Array  # [shards, tokens, head_dim]: that of the token's group, if the token ends one.


class AttentionBackend(Protocol):
    """For one layer. Arrays begin with [shards, tokens]."""

    has_cache: ClassVar[bool]  # With a cache, keys that come without values are used as both.

    def select(self, index: Index) -> None:
        """Limits `attend` to the keys that each token selects."""

    def attend(self, heads: Heads) -> jax.Array:
        """The heads' outputs."""

    def recent(self, x: jax.Array, count: int) -> list[jax.Array]:
        """`x` at the last `count` tokens up to each token, oldest first. It is 0 before the sequence begins."""

    def recur(self, inputs: DeltaInputs) -> jax.Array:
        """The gated delta rule's outputs."""

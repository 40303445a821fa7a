"""What a pass learns of a model's routers, and the choices that it replays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.models.feedforward.router import Choice
from jaxrlhf.models.layers import take_tokens


class RoutingStatistics(NamedTuple):
    """Of one layer, or with the layers as a first axis."""

    loads: jax.Array  # [experts]: the tokens that each has taken.
    mismatch: jax.Array  # [shards, targets]: whether the router's own choice differs from the replayed one.
    imbalance: jax.Array  # [shards, targets]: the balance loss of the target's sequence, 1 if it is even.

    @classmethod
    def of(cls, choice: Choice, batch: Microbatch) -> "RoutingStatistics":
        """The balance loss is Switch Transformer's (Fedus et al., 2022), for each sequence as in DeepSeek-V2.

        Over a microbatch, it would change with the packing.
        """
        count = choice.probabilities.shape[-1]
        active = choice.experts.shape[-1]
        taken = (choice.experts[..., None] == jnp.arange(count)).sum(-2, jnp.float32) * batch.used[..., None]
        differs = (jnp.sort(choice.experts) != jnp.sort(choice.own)).any(-1)
        shares, probabilities = (_sequence_means(values, batch) for values in (taken / active, choice.probabilities))
        imbalance = count * (shares * probabilities).sum(-1)
        return cls(taken.sum((0, 1)), take_tokens(differs, batch.target_indices), imbalance)


class RoutingRecord:
    """A model fills it in as it runs. `replayed` is [shards, targets, layers with experts, active], or -1."""

    def __init__(self, replayed: jax.Array | None = None) -> None:
        self.replayed = replayed
        self.statistics: RoutingStatistics | None = None

    def replayed_by_token(self, batch: Microbatch) -> jax.Array | None:
        """[layers with experts, shards, tokens, active]. Of the targets that read one token, the last counts."""
        if self.replayed is None:
            return None
        numbers = jnp.where(batch.target_mask & (self.replayed[..., 0, 0] >= 0), jnp.arange(batch.size), -1)
        readers = jax.vmap(lambda at, own: jnp.full(batch.size, -1).at[at].max(own))(batch.target_indices, numbers)
        by_token = jnp.where(readers[..., None, None] >= 0, take_tokens(self.replayed, readers), -1)
        return jnp.moveaxis(by_token, 2, 0).astype(jnp.int32)


def _sequence_means(values: jax.Array, batch: Microbatch) -> jax.Array:
    """From [shards, tokens, n] to each target's mean over its whole sequence, shared beginning included."""

    def of_sequence(values: jax.Array, packed: Microbatch) -> jax.Array:
        # A token's value counts from itself to its subtree's end.
        along_paths = values.at[packed.subtree_ends].add(-values, mode="drop").cumsum(0)
        reached = jnp.where(packed.target_mask, packed.target_indices, 0)
        last = jax.ops.segment_max(reached, packed.target_sequences, len(reached))[packed.target_sequences]
        return along_paths[last] / (packed.positions[last, None] + 1)

    return jax.vmap(of_sequence)(values, batch)

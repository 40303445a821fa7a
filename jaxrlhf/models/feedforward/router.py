"""Chooses each token's experts, and weighs them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.kernels.products import contract
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import Depth, param, unit_rms

CHOICE = "expert_choice"  # The backward pass keeps it, as a recomputation might round to another.


class Choice(NamedTuple):
    """Each [shards, tokens, ...]."""

    experts: jax.Array  # [active]: those that the token goes through.
    weights: jax.Array  # [active]
    own: jax.Array  # [active]: the router's, even where another choice is replayed.
    probabilities: jax.Array  # [all experts]


class Router(nnx.Module):
    """It computes in float32, since a choice between near ties depends on the last digits."""

    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        experts = architecture.experts
        hidden = architecture.hidden_size
        assert experts
        self.experts = experts
        self.norm_eps = architecture.norm_eps
        self.is_frozen = False
        self.weight = param(stack, (experts.count, hidden), (None, "hidden"), precise=True)
        self.bias = param(stack, (experts.count,), (None,), precise=True) if experts.bias else None
        self.choice_bias = param(stack, (experts.count,), (None,), precise=True) if experts.sigmoid else None
        self.input_scale = param(stack, (hidden,), (None,), precise=True) if experts.beside_mlp else None
        self.output_scale = param(stack, (experts.count,), (None,), precise=True) if experts.beside_mlp else None

    def __call__(self, x: jax.Array, replayed: jax.Array | None) -> Choice:
        """`replayed` is -1 for the tokens that are left to the router."""
        spec = self.experts
        x = x.astype(jnp.float32)
        if self.input_scale is not None:
            x = unit_rms(x, self.norm_eps) * self._value(self.input_scale) * x.shape[-1] ** -0.5
        logits = contract("sth,eh->ste", x, self._value(self.weight))
        if self.bias is not None:
            logits += self._value(self.bias)
        scores = jax.nn.sigmoid(logits) if spec.sigmoid else jax.nn.softmax(logits)
        ranks = logits if self.choice_bias is None else self._within_best_groups(scores + self.choice_bias[...])
        own = checkpoint_name(jax.lax.top_k(jax.lax.stop_gradient(ranks), spec.active)[1], CHOICE)
        chosen = own if replayed is None else jnp.where(replayed < 0, own, replayed)
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
        if spec.normalized:
            gates = gates / (gates.sum(-1, keepdims=True) + 1e-20)
        if self.output_scale is not None:
            gates *= self._value(self.output_scale)[chosen]
        return Choice(chosen, spec.scale * gates, own, scores / (scores.sum(-1, keepdims=True) + 1e-20))

    def _value(self, weight: nnx.Param) -> jax.Array:
        return jax.lax.stop_gradient(weight[...]) if self.is_frozen else weight[...]

    def _within_best_groups(self, scores: jax.Array) -> jax.Array:
        """The scores, with -inf outside the groups whose two best scores have the highest sum (DeepSeek-AI, 2024)."""
        kept, groups = self.experts.groups
        if kept == groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], groups, -1)
        group_scores = jax.lax.top_k(grouped, 2)[0].sum(-1)
        _, best = jax.lax.top_k(group_scores, kept)
        is_kept = (best[..., None] == jnp.arange(groups)).any(-2)
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)

"""One layer: a mixer and a feed-forward, with their norms and sums."""

from typing import NamedTuple

import jax
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.feedforward.dense import MLP
from jaxrlhf.models.feedforward.experts import InStack, Mixture
from jaxrlhf.models.feedforward.router import Choice
from jaxrlhf.models.layer_embeddings import EmbeddingMixIn
from jaxrlhf.models.layers import Norm, param, scaled
from jaxrlhf.models.mixers.attention import Attention, Positions
from jaxrlhf.models.mixers.backend import AttentionBackend
from jaxrlhf.models.mixers.delta import Delta
from jaxrlhf.models.mixers.indexer import Indexer
from jaxrlhf.models.mixers.latent import LatentAttention
from jaxrlhf.models.streams import StreamGates


class BlockInputs(NamedTuple):
    """What a layer takes besides the hidden states."""

    backend: AttentionBackend
    compute: Compute
    positions: Positions
    used: jax.Array  # [shards, tokens]
    own_embedding: jax.Array | None = None
    distances: jax.Array | None = None
    replayed: jax.Array | None = None  # The choices of experts to replay.
    place: InStack | None = None


class Block(nnx.Module):
    """All the layers of one kind, stacked; or one of them, sliced from the stack."""

    def __init__(self, architecture: Architecture, layers: int) -> None:
        self.architecture = architecture
        a = architecture
        stack = (layers,)
        attention = LatentAttention if a.latent else Attention
        self.attention = None if a.delta else attention(stack, a)
        self.indexer = Indexer(stack, a) if a.selection else None
        self.delta = Delta(stack, a) if a.delta else None
        self.mlp = MLP(stack, a.mlp_size, a) if a.has_mlp else None
        self.experts = Mixture(stack, a) if a.experts else None
        for place in a.norms:
            setattr(self, f"{place}_norm", Norm(stack, a.hidden_size, a))
        if a.streams:
            self.attention_gates = StreamGates(stack, a)
            self.mlp_gates = StreamGates(stack, a)
        self.own_embedding = EmbeddingMixIn(stack, a) if a.layer_embeddings else None
        self.gain = param(stack, (1,), (None,)) if a.layer_gain else None

    def __call__(self, x: jax.Array, inputs: BlockInputs) -> tuple[jax.Array, Choice | None]:
        a = self.architecture
        if a.streams:
            x = self.attention_gates.add(x, self._mix(self.attention_gates.read(x), inputs))
            change, choice = self._feed_forward(self.mlp_gates.read(x), inputs)
            return self.mlp_gates.add(x, change), choice
        if a.residual == "normed":
            x = self._norm("attention", x + self._mix(x, inputs))
            change, choice = self._feed_forward(x, inputs)
            return self._norm("mlp", x + change), choice
        normed = self._norm("attention", x)
        mixed = x + scaled(self._norm("attention_output", self._mix(normed, inputs)), a.residual_scale)
        if a.residual == "sequential" or "mlp" in a.norms:  # Parallel sublayers may share one norm.
            normed = self._norm("mlp", mixed if a.residual == "sequential" else x)
        if self.mlp is not None and self.experts is not None:
            routed, choice = self._feed_forward(mixed, inputs)  # They norm their input themselves.
            change = self._norm("dense_output", self.mlp(normed)) + self._norm("experts_output", routed)
        else:
            change, choice = self._feed_forward(normed, inputs)
        x = mixed + scaled(self._norm("mlp_output", change), a.residual_scale)
        if self.own_embedding is not None and inputs.own_embedding is not None:
            x += self.own_embedding(x, inputs.own_embedding)
        if self.gain is not None:
            x *= jax.lax.stop_gradient(self.gain[...])
        return x, choice

    def _norm(self, place: str, x: jax.Array) -> jax.Array:
        return getattr(self, f"{place}_norm")(x) if place in self.architecture.norms else x

    def _mix(self, x: jax.Array, inputs: BlockInputs) -> jax.Array:
        if self.delta is not None:
            return self.delta(x, inputs.backend)
        if self.indexer is not None:
            inputs.backend.select(self.indexer(x, inputs.positions, inputs.backend))
        assert self.attention is not None
        return self.attention(x, inputs.positions, inputs.distances, inputs.backend)

    def _feed_forward(self, x: jax.Array, inputs: BlockInputs) -> tuple[jax.Array, Choice | None]:
        if self.experts is not None:
            return self.experts(x, inputs.used, inputs.replayed, inputs.place, inputs.compute)
        assert self.mlp is not None
        return self.mlp(x), None

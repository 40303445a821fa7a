"""One transformer for all families, decoders and encoders."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.kernels.attention.masked import is_kernel_output
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.block import Block, BlockInputs
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.feedforward.experts import InStack
from jaxrlhf.models.feedforward.routed import PRODUCTS
from jaxrlhf.models.feedforward.router import CHOICE
from jaxrlhf.models.heads import Head, ScoreHead
from jaxrlhf.models.layer_embeddings import LayerEmbeddings
from jaxrlhf.models.layers import Embedding, Linear, Norm, scaled, take_tokens
from jaxrlhf.models.logprobs import Settings, TargetStatistics, Unembedding, chunked_logprobs, scaled_logits
from jaxrlhf.models.mixers.attention import Positions
from jaxrlhf.models.mixers.exchange import Exchange
from jaxrlhf.models.mixers.packed import PackedBackend, by_window
from jaxrlhf.models.routing import RoutingRecord, RoutingStatistics
from jaxrlhf.models.scanning import ByKind, scan_layers
from jaxrlhf.models.streams import StreamGates
from jaxrlhf.models.truncation import Truncation
from jaxrlhf.runtime.host_memory import HOST
from jaxrlhf.runtime.mesh import constrain

_LAYER_INPUT = "layer input"
_BIAS_COLUMNS = 128  # One would do, but devices could then no longer split the weight.


class Transformer(nnx.Module):
    routing: RoutingRecord | None = None  # A pass may set it.

    def __init__(self, architecture: Architecture, head: Head, compute: Compute) -> None:
        self.architecture = a = architecture
        self.compute = compute
        self.embedding = Embedding(a.vocab_size, a.hidden_size, "vocab")
        if a.learned_positions:
            self.position_embedding = Embedding(a.position_offset + a.max_positions, a.hidden_size)
        if a.token_types:
            self.type_embedding = Embedding(a.token_types, a.hidden_size)
        if a.embedding_norm:
            self.embedding_norm = Norm((), a.hidden_size, a)
        if a.relative_positions:
            self.distance_embedding = Embedding(2 * a.relative_positions.span, a.hidden_size)
            self.distance_norm = Norm((), a.hidden_size, a) if a.relative_positions.normed else None
        self.layer_embeddings = LayerEmbeddings(a) if a.layer_embeddings else None
        for name, stack in a.stacks.items():
            setattr(self, name, Block(stack.architecture, len(stack.layers)))
        if a.final_norm:
            self.norm = Norm((), a.hidden_size, a)
        if a.streams:
            self.final_gates = StreamGates((), a, writes=False)
        if head.kind == "language" and not a.tied_embeddings:
            self.unembedding = Linear((), a.vocab_size, a.hidden_size, ("vocab", "hidden"), bias=a.logit_bias)
        if head.kind in ("linear", "mlp"):
            self.head = ScoreHead(a, head)

    def logprobs(
        self,
        batch: Microbatch,
        temperature: float = 1.0,
        truncation: Truncation | None = None,
        teacher: "Transformer | None" = None,
    ) -> TargetStatistics:
        """Each target's log-probability, its entropy, and its KL to a teacher."""
        platform = self.compute.platform
        cap = self.architecture.logit_softcap
        teacher_cap = teacher.architecture.logit_softcap if teacher else None
        settings = Settings(
            temperature,
            cap,
            platform.logit_chunk,
            platform.arranges_products,
            truncation,
            teacher_cap,
            self.compute.mesh,
        )
        # Used targets come first, so the devices along `sequence` take them in turns, to get equally many.
        parts = self.compute.mesh.shape["sequence"]
        indices = _in_turns(batch.target_indices, parts)
        labels = _in_turns(batch.target_labels, parts)
        mask = _in_turns(batch.target_mask, parts)
        taught = teacher._unembedding_of(batch, indices) if teacher else None
        found = chunked_logprobs(self._unembedding_of(batch, indices), labels, mask, settings, taught)
        return jax.tree.map(lambda x: _in_turns(x, batch.size // parts), found)

    def scores(self, batch: Microbatch) -> jax.Array:
        """The head's outputs at each target, [shards, targets, outputs]."""
        pooler = self.architecture.pooler
        return self.head(self.mean_states(batch) if pooler and pooler.mean else self.target_states(batch))

    def target_states(self, batch: Microbatch) -> jax.Array:
        """The last hidden state at each target, [shards, targets, hidden]."""
        return self._states_at(batch, batch.target_indices)

    def mean_states(self, batch: Microbatch) -> jax.Array:
        """An encoder's mean hidden state over each target's sequence, whose tokens share one subtree end."""
        states = self._finished(self.run_layers(batch)).astype(jnp.float32)
        add_up = jax.vmap(lambda values, ends: jax.ops.segment_sum(values, ends - 1, batch.size)[ends - 1])
        means = add_up(states, batch.subtree_ends) / add_up(jnp.ones_like(states[..., :1]), batch.subtree_ends)
        return take_tokens(means, batch.target_indices)

    def logits(self, x: jax.Array, temperature: float) -> jax.Array:
        """Next-token logits from the last layer's output, for the few tokens of a decoding step."""
        a = self.architecture
        arranged = self.compute.platform.arranges_products
        states = scaled(self._finished(x), a.logit_scale)
        logits = scaled_logits(states, self._output_weight(), temperature, a.logit_softcap, arranged)
        return logits + self._output_bias().astype(jnp.float32) / temperature if a.logit_bias else logits

    def embed(
        self, token_ids: jax.Array, positions: jax.Array, token_types: jax.Array | int = 0
    ) -> tuple[jax.Array, jax.Array | None]:
        """The first layer's input, and each layer's own embedding if the model has those."""
        a = self.architecture
        dtype = self.compute.dtype
        x = self.embedding(token_ids, dtype) * jnp.asarray(a.embedding_scale, dtype)
        if a.learned_positions:
            x += self.position_embedding(positions + a.position_offset, dtype)
        if a.token_types:
            x += self.type_embedding(jnp.asarray(token_types), dtype)
        x = self.embedding_norm(x) if a.embedding_norm else x
        if a.streams:
            x = jnp.tile(x, a.streams[0])
        return x, None if self.layer_embeddings is None else self.layer_embeddings(token_ids, x)

    def run_layers(self, batch: Microbatch) -> jax.Array:
        """The last layer's output for every token."""
        a = self.architecture
        compute = self.compute
        x, own_embeddings = self.embed(batch.token_ids, batch.positions, batch.token_types)
        used = batch.used
        distances = self._distances()
        positions = {
            name: {sliding: Positions.of(batch.positions, stack.architecture, sliding) for sliding in (False, True)}
            for name, stack in a.stacks.items()
        }

        def run_layer(name: str, carry: tuple[jax.Array, dict[bool, Any]], scanned: Any) -> tuple[Any, Any]:
            x, last_keys = checkpoint_name(carry, _LAYER_INPUT)
            block, index, sliding, own_embedding, replayed = scanned
            windows = {layer in a.sliding_layers for layer in a.stacks[name].layers}
            sliding = sliding if len(windows) > 1 else windows.pop()
            earlier = last_keys[sliding] if last_keys else None
            backend = PackedBackend(batch, block.architecture, compute, sliding, earlier)
            placed = by_window(sliding, positions[name].get)
            place = InStack(getattr(self, name).experts, index)
            x, choice = block(x, BlockInputs(backend, compute, placed, used, own_embedding, distances, replayed, place))
            if last_keys and backend.own_keys:
                last_keys = last_keys | {sliding: backend.own_keys}
            statistics = RoutingStatistics.of(choice, batch) if choice and self.routing else None
            return (constrain(x, compute.mesh, "batch", "tokens"), last_keys), statistics

        body = jax.checkpoint(run_layer, prevent_cse=False, policy=_kept_for_gradient(compute), static_argnums=0)
        kinds = [a.stack_of(n)[0] for n in range(a.num_layers)]
        start = constrain(x, compute.mesh, "batch", "tokens")
        stacks = self._by_stack(batch, own_embeddings)
        (x, _), found = scan_layers(body, kinds, (start, self._no_keys(x)), stacks, nests=compute.remat != "offload")
        statistics = [own for own in found.values() if own]
        if self.routing and statistics:
            self.routing.statistics = jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *statistics)
        return x

    def _by_stack(self, batch: Microbatch, own_embeddings: jax.Array | None) -> ByKind:
        """For each layer: its weights and index, whether it has a window, its own embedding, and experts to replay."""
        a = self.architecture
        found = {}
        replayed = self.routing.replayed_by_token(batch) if self.routing else None
        for name, (kind, layers) in a.stacks.items():
            own = None if own_embeddings is None else own_embeddings[np.array(layers)]
            chosen = None
            if kind.experts and replayed is not None:
                chosen = replayed[np.searchsorted(a.expert_layers, layers)]
            sliding = jnp.array([layer in a.sliding_layers for layer in layers])
            found[name] = getattr(self, name), jnp.arange(len(layers)), sliding, own, chosen
        return found

    def _no_keys(self, x: jax.Array) -> dict[bool, Any]:
        """Where later layers reuse keys and values, the latest are carried along, with and without a window."""
        a = self.architecture
        if not any(layer.reuses_keys for layer in a.layers):
            return {}
        heads = {n in a.sliding_layers: (layer.num_kv_heads, layer.head_dim) for n, layer in enumerate(a.layers)}
        return {sliding: (jnp.zeros((*x.shape[:2], *shape), x.dtype),) * 2 for sliding, shape in heads.items()}

    def _distances(self) -> jax.Array | None:
        if not self.architecture.relative_positions:
            return None
        embeddings = self.distance_embedding.weight[...].astype(self.compute.dtype)
        return embeddings if self.distance_norm is None else self.distance_norm(embeddings)

    def _finished(self, x: jax.Array) -> jax.Array:
        if self.architecture.streams:
            return self.final_gates.read(x)
        return self.norm(x) if self.architecture.final_norm else x

    def _states_at(self, batch: Microbatch, indices: jax.Array) -> jax.Array:
        exchange = Exchange(self.compute.mesh, self.architecture.residual_size)  # Each feature is a head.
        states = take_tokens(exchange.to_heads(self.run_layers(batch)), indices)
        return self._finished(exchange.to_tokens(states))

    def _unembedding_of(self, batch: Microbatch, indices: jax.Array) -> Unembedding:
        states = scaled(self._states_at(batch, indices), self.architecture.logit_scale)
        weight = self._output_weight().astype(self.compute.dtype)
        if self.architecture.logit_bias:  # As the weight of a feature that is always 1.
            states = jnp.pad(states, ((0, 0), (0, 0), (0, _BIAS_COLUMNS)), constant_values=1)
            weight = jnp.hstack([weight, jnp.pad(self._output_bias()[:, None], ((0, 0), (0, _BIAS_COLUMNS - 1)))])
        return Unembedding(states, weight)

    def _output_weight(self) -> jax.Array:
        return (self.embedding if self.architecture.tied_embeddings else self.unembedding).weight[...]

    def _output_bias(self) -> jax.Array:
        assert self.unembedding.bias is not None
        return self.unembedding.bias[...].astype(self.compute.dtype)


def _in_turns(x: jax.Array, step: int) -> jax.Array:
    """Reorders [shards, targets]: every `step`th from the first, then from the second, and so on."""
    return x.reshape(len(x), -1, step).swapaxes(1, 2).reshape(x.shape)


def _kept_for_gradient(compute: Compute) -> Any:
    """Even without remat, only attention's and the linear layers' outputs are kept: the rest is cheaper to redo."""
    policies = jax.checkpoint_policies
    if compute.remat == "offload":  # Attention runs again, as XLA cannot offload from within its loops and branches.
        return policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[CHOICE],
            names_which_can_be_offloaded=[_LAYER_INPUT],
            offload_src="device",
            offload_dst=HOST,
        )
    kept = [is_kernel_output, policies.save_only_these_names(CHOICE)]
    if not compute.remat:
        kept += [policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(PRODUCTS)]
    return functools.reduce(policies.save_from_both_policies, kept)

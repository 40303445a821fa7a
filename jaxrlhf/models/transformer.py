"""One decoder and one encoder for all families."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.models.architecture import Architecture, Rope
from jaxrlhf.models.attention import packed_attention, take_tokens
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head, ScoreHead
from jaxrlhf.models.kernels import is_kernel_output
from jaxrlhf.models.layers import MLP, Attend, Attention, Embedding, Linear, Norm
from jaxrlhf.models.logprobs import Settings, TargetStatistics, Unembedding, chunked_logprobs, scaled_logits
from jaxrlhf.models.patterns import Pattern
from jaxrlhf.models.truncation import Truncation
from jaxrlhf.runtime.mesh import constrain


class Layer(nnx.Module):
    """All of a network's layers, stacked; or one of them, sliced from the stack."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = a = architecture
        stack = (a.num_layers,)
        self.attention, self.attention_norm = Attention(stack, a), Norm(stack, a.hidden_size, a)
        self.mlp, self.mlp_norm = MLP(stack, a), Norm(stack, a.hidden_size, a)
        if a.output_norms:
            self.attention_output_norm = Norm(stack, a.hidden_size, a)
            self.mlp_output_norm = Norm(stack, a.hidden_size, a)

    def __call__(self, x: jax.Array, rotation: jax.Array | None, attend: Attend) -> tuple[jax.Array, Any]:
        a = self.architecture
        if a.encoder:  # Its norms come after each residual sum.
            change, kept = self.attention(x, rotation, attend)
            x = self.attention_norm(x + change)
            return self.mlp_norm(x + self.mlp(x)), kept
        change, kept = self.attention(self.attention_norm(x), rotation, attend)
        x += _scaled(self.attention_output_norm(change) if a.output_norms else change, a.residual_scale)
        change = self.mlp(self.mlp_norm(x))
        return x + _scaled(self.mlp_output_norm(change) if a.output_norms else change, a.residual_scale), kept


class Transformer(nnx.Module):
    def __init__(self, architecture: Architecture, head: Head, compute: Compute) -> None:
        self.architecture = a = architecture
        self.compute = compute
        self.embedding = Embedding(a.vocab_size, a.hidden_size, "vocab")
        if a.rope is None:
            self.position_embedding = Embedding(a.position_offset + a.max_positions, a.hidden_size)
        if a.token_types:
            self.type_embedding = Embedding(a.token_types, a.hidden_size)
        self.layers = Layer(a)
        self.norm = Norm((), a.hidden_size, a)  # An encoder has it before its layers, a decoder after them.
        if head.kind == "language" and not a.tied_embeddings:
            self.unembedding = Linear((), a.vocab_size, a.hidden_size, ("vocab", "hidden"))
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
        platform, teacher_cap = self.compute.platform, teacher.architecture.logit_softcap if teacher else None
        cap, arranged = self.architecture.logit_softcap, platform.arranges_products
        settings = Settings(
            temperature, cap, platform.logit_chunk, arranged, truncation, teacher_cap, self.compute.mesh
        )
        taught = teacher._unembedding_of(batch) if teacher else None
        return chunked_logprobs(self._unembedding_of(batch), batch.target_labels, batch.target_mask, settings, taught)

    def scores(self, batch: Microbatch) -> jax.Array:
        """The head's outputs at each target, [shards, targets, outputs]."""
        return self.head(self.target_states(batch))

    def target_states(self, batch: Microbatch) -> jax.Array:
        """The last hidden state at each target, [shards, targets, hidden]."""
        states = take_tokens(self.run_layers(batch)[0], batch.target_indices)
        return states if self.architecture.encoder else self.norm(states)

    def logits(self, x: jax.Array, temperature: float) -> jax.Array:
        """Next-token logits from the last layer's output, for the few tokens of a decoding step."""
        cap, arranged = self.architecture.logit_softcap, self.compute.platform.arranges_products
        states = _scaled(self.norm(x), self.architecture.logit_scale)
        return scaled_logits(states, self._output_weight(), temperature, cap, arranged)

    def embed(self, token_ids: jax.Array, positions: jax.Array, token_types: jax.Array | int = 0) -> jax.Array:
        a, dtype = self.architecture, self.compute.dtype
        x = self.embedding(token_ids, dtype) * jnp.asarray(a.embedding_scale, dtype)
        if a.rope is None:
            x += self.position_embedding(positions + a.position_offset, dtype)
        if a.token_types:
            x += self.type_embedding(jnp.asarray(token_types), dtype)
        return self.norm(x) if a.encoder else x

    def run_layers(self, batch: Microbatch, *, keep_keys: bool = False) -> tuple[jax.Array, Any]:
        """The last layer's output for every token and, if asked for, all layers' keys and values."""
        a, mesh = self.architecture, self.compute.mesh
        rotations = {sliding: self.rotation(batch.positions, sliding) for sliding in (False, True)}

        def attention(sliding: bool, *qkv: jax.Array) -> jax.Array:
            return packed_attention(batch, Pattern.of(a, sliding), self.compute, *qkv)

        def run_layer(x: jax.Array, scanned: tuple[Layer, jax.Array]) -> tuple[jax.Array, Any]:
            layer, sliding = scanned

            def by_layer_kind(fn: Any, *operands: jax.Array) -> Any:
                if len(a.sliding_layers) in (0, a.num_layers):
                    return fn(bool(a.sliding_layers), *operands)
                return jax.lax.cond(sliding, functools.partial(fn, True), functools.partial(fn, False), *operands)

            def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
                return by_layer_kind(attention, query, key, value), (key, value) if keep_keys else None

            x, kept = layer(x, by_layer_kind(rotations.get), attend)
            return constrain(x, mesh, "batch"), kept

        is_sliding = jnp.array([index in a.sliding_layers for index in range(a.num_layers)])
        x = constrain(self.embed(batch.token_ids, batch.positions, batch.token_types), mesh, "batch")
        # Even without remat, only attention's and the linear layers' outputs are kept: the rest is cheaper to redo.
        policies = jax.checkpoint_policies
        products = policies.nothing_saveable if self.compute.remat else policies.dots_with_no_batch_dims_saveable
        kept = policies.save_from_both_policies(is_kernel_output, products)
        body = jax.checkpoint(run_layer, prevent_cse=False, policy=kept)
        return jax.lax.scan(body, x, (self.layers, is_sliding))

    def rotation(self, positions: jax.Array, sliding: bool) -> jax.Array | None:
        """RoPE's cosines and sines, [2, *positions.shape, head_dim / 2]."""
        a = self.architecture
        rope: Rope | None = a.sliding_rope if sliding and a.sliding_rope else a.rope
        if rope is None:
            return None
        angles = positions[..., None] * jnp.array(rope.frequencies, jnp.float32)
        return rope.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])

    def _unembedding_of(self, batch: Microbatch) -> Unembedding:
        states = _scaled(self.target_states(batch), self.architecture.logit_scale)
        return Unembedding(states, self._output_weight().astype(self.compute.dtype))

    def _output_weight(self) -> jax.Array:
        return (self.embedding if self.architecture.tied_embeddings else self.unembedding).weight[...]


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    """In float32, as bfloat16 would round the factor itself."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)

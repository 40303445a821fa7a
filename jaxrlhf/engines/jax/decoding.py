"""The JAX sampler's device side: `Decoding.prefill` fills the cache, and `Decoding.decode` samples tokens."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.engines.jax import recurrence
from jaxrlhf.engines.jax.backend import CachedBackend, exchange_of
from jaxrlhf.engines.jax.cache import Cache, CacheShape, PoolShape, Rows, State, Tokens
from jaxrlhf.kernels.paged.choice import stored_sizes
from jaxrlhf.models.block import BlockInputs
from jaxrlhf.models.mixers.attention import Positions
from jaxrlhf.models.mixers.exchange import BY_HEAD, Exchange
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import truncate
from jaxrlhf.runtime.mesh import abstract_array, batch_shards, constrain

DECODE_LOOP = "decode_steps"  # Its name in profiles and in compiled programs.


class Slots(NamedTuple):
    """The sequences that a call decodes, each array [shards, slots]."""

    room: Any  # How many more tokens it may sample. 0 in an unused slot.
    token: Any  # The next token to go through the model. At first, it is the prompt's last.
    position: Any  # That token's position in its sequence.
    sampled_count: Any  # How many tokens it has sampled so far. With the seed, that decides its random numbers.
    seed: Any  # [shards, slots, 2]
    logit_scale: Any  # What its logits are multiplied by. 0 stands for the likeliest token.


class Sampled(NamedTuple):
    """What one call has sampled. Only a slot's first `lengths` steps are valid."""

    lengths: Any  # [shards, slots]
    ids: Any  # [shards, slots, steps]
    logprobs: Any
    routing: Any = None  # [shards, slots, steps, layers, experts], if it is to be replayed.


class _LoopState(NamedTuple):
    """What one decoding step hands to the next."""

    step: Any
    slots: Slots
    cache: Cache
    outputs: tuple[Any, Any, Any]  # The ids, log-probabilities and routing so far, shaped as in `Sampled`.


@dataclass(frozen=True)
class Decoding:
    network: Network
    mesh: Mesh  # The same devices as the network's, with no weight but experts split over the batch axes.
    rollout: config.Rollout
    stop_ids: Sequence[int]
    cache_shape: CacheShape
    kernel: str  # For paged attention.

    @property
    def shards(self) -> int:
        return batch_shards(self.mesh)

    @functools.cached_property
    def pools(self) -> list[PoolShape]:
        return self.cache_shape.pools(self.network.architecture)

    @property
    def in_lockstep(self) -> bool:
        """Whether results must come in the order of their lengths."""
        return bool(self.rollout.extra_prompts) and not self.rollout.has_turns

    def logit_scale(self, temperature: float) -> float:
        """The factor that takes logits from the rollout's temperature to this one, or 0 for greedy decoding.

        Logits are computed at the rollout's temperature so that the arithmetic is the same as the trainer's.
        """
        return self.rollout.temperature / temperature if temperature else 0.0

    def abstract_weights(self) -> dict[str, Any]:
        """A copy in the compute precision, with an array for each layer: slicing a stack would copy at each token."""
        network = self.network

        def laid_out(name: str, weight: jax.ShapeDtypeStruct) -> Any:
            described = network.described[name]
            axes = tuple(None if axis in ("hidden", "expert_hidden") else axis for axis in described.axes)
            dtype = network.compute_dtype(name, weight.dtype)
            array = abstract_array(self.mesh, described.shape, dtype, axes)
            return (array,) * len(described.layers) if described.layers else array

        return {name: laid_out(name, weight) for name, weight in network.shapes.items()}

    def abstract_cache(self) -> Cache:
        architecture = self.network.architecture
        dtype = self.network.compute.dtype
        pages: dict[int, Any] = {}
        for pool in self.pools:
            kv_heads = exchange_of(architecture, pool.layers[0], self.cache_shape, self.mesh).spread_heads
            _, width = stored_sizes(self.kernel, pool.heads[1], is_latent=bool(architecture.latent))
            shape = (self.shards, pool.pages, kv_heads, self.cache_shape.page, width)
            pages |= dict.fromkeys(pool.layers, abstract_array(self.mesh, shape, dtype, BY_HEAD))
        states: dict[int, State] = {}
        group_keys: dict[int, Any] = {}
        for number, layer in enumerate(architecture.layers):
            delta = layer.delta
            if delta:
                heads = Exchange(self.mesh, delta.value_heads).spread_heads
                shape = (self.shards, self.cache_shape.states, heads, delta.key_dim, delta.value_dim)
                history = self._per_shard(self.cache_shape.states, delta.kernel - 1, delta.channels, dtype=dtype)
                states[number] = State(history, abstract_array(self.mesh, shape, jnp.float32, BY_HEAD))
            indexer = layer.selection
            if indexer:
                history = self._per_shard(self.cache_shape.states, indexer.group - 1, indexer.head_dim, dtype=dtype)
                states[number] = State(history, None)
            selection = layer.selection_among(self.cache_shape.longest)
            if selection:
                in_page = math.ceil(self.cache_shape.page / selection.group)
                group_keys[number] = self._per_shard(self.cache_shape.pages, in_page, selection.head_dim, dtype=dtype)
        return Cache(pages, states, group_keys)

    def abstract_rows(self, rows: int, groups: int, readers: int) -> Rows:
        per_row = self._per_shard(rows)
        return Rows(
            tables=self._per_shard(rows, len(self.pools), self.cache_shape.table_width),
            shared=per_row,
            groups=self._per_shard(groups, readers),
            members=per_row,
            source_states=per_row,
            target_states=per_row,
        )

    def abstract_tokens(self, chunks: int, size: int) -> Tokens:
        per_token = self._per_shard(chunks, size)
        return Tokens(ids=per_token, positions=per_token, active=self._per_shard(chunks, size, dtype=bool))

    def abstract_slots(self, slots: int) -> Slots:
        per_slot = self._per_shard(slots)
        return Slots(
            room=per_slot,
            token=per_slot,
            position=per_slot,
            sampled_count=per_slot,
            seed=self._per_shard(slots, 2, dtype=jnp.uint32),
            logit_scale=self._per_shard(slots, dtype=jnp.float32),
        )

    def _per_shard(self, *shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return abstract_array(self.mesh, (self.shards, *shape), dtype, ("batch",))

    def lay_out(self, weights: Weights) -> dict[str, Any]:
        """The sampler's copy of the weights."""

        def laid_out(name: str, weight: jax.Array) -> Any:
            weight = weight.astype(self.network.compute_dtype(name, weight.dtype))
            return jnp.unstack(weight) if self.network.described[name].layers else weight

        return {name: laid_out(name, weight) for name, weight in weights.items()}

    def prefill(self, weights: dict[str, Any], cache: Cache, rows: Rows, tokens: Tokens) -> Cache:
        """Adds chunks of prompts. A token's keys follow from the tokens before it, whatever else is in the call."""
        cache, _, _ = self._run_layers(weights, cache, rows, tokens)
        return cache

    def decode(
        self, weights: dict[str, Any], cache: Cache, rows: Rows, slots: Slots, stop_at_active: jax.Array
    ) -> tuple[Cache, Sampled]:
        """Takes `cache_shape.steps` decoding steps, or stops sooner once at most `stop_at_active` slots are going."""

        def goes_on(state: _LoopState) -> jax.Array:
            return (state.step < self.cache_shape.steps) & ((state.slots.room > 0).sum() > stop_at_active)

        step = functools.partial(self._step, weights, rows)
        shape = (*slots.room.shape, self.cache_shape.steps)
        routing = None
        if self.rollout.replay_routing:
            routing = jnp.zeros((*shape, *self.network.architecture.routing_shape), jnp.int16)
        # During the loop each slot has its recurrent state to itself, outside the pool.
        loop_cache = cache._replace(states=recurrence.into_slots(cache.states, rows))
        outputs = (jnp.zeros(shape, jnp.int32), jnp.zeros(shape), routing)
        with jax.named_scope(DECODE_LOOP):
            end = jax.lax.while_loop(goes_on, step, _LoopState(0, slots, loop_cache, outputs))
        states = recurrence.back_from_slots(cache.states, end.cache.states, rows)
        lengths = end.slots.sampled_count - slots.sampled_count
        return end.cache._replace(states=states), Sampled(lengths, *end.outputs)

    def _step(self, weights: dict[str, Any], rows: Rows, state: _LoopState) -> _LoopState:
        """One decoding step. Each active slot's token goes through the model, and the slot draws its next token.

        On the way, each attention layer writes the token's key and value to the slot's pages, and then reads those
        pages. The host has assigned enough pages for the whole call, so `rows` never changes.
        """
        slots = state.slots
        active = slots.room > 0
        tokens = Tokens(slots.token[..., None], slots.position[..., None], active[..., None])
        cache, hidden, experts = self._run_layers(weights, state.cache, rows, tokens)
        logits = self._logits(weights, hidden)
        slots, logprob = self._sample(slots, logits)
        routing = jnp.stack(experts, 2).astype(jnp.int16) if self.rollout.replay_routing else None

        def record(so_far: jax.Array, new: jax.Array) -> jax.Array:
            return so_far.at[:, :, state.step].set(new)

        next_step = state.step + 1
        outputs = jax.tree.map(record, state.outputs, (slots.token, logprob, routing))
        return _LoopState(next_step, slots, cache, outputs)

    def _run_layers(
        self, weights: dict[str, Any], cache: Cache, rows: Rows, tokens: Tokens
    ) -> tuple[Cache, jax.Array, list[jax.Array]]:
        """Gives the cache with these tokens in it, the last layer's output, and the experts that each mixture chose."""
        a = self.network.architecture
        cache = Cache(dict(cache.pages), dict(cache.states), dict(cache.group_keys))  # The backends write to this copy.
        compute = dataclasses.replace(self.network.compute, mesh=self.mesh)
        ids, positions, active = (x.reshape(self.shards, -1) for x in tokens)
        x, layer_embeddings = self._with_layer(weights, 0).embed(ids, positions)
        positions_for = functools.cache(functools.partial(Positions.of, positions))  # Once for each kind of layer.
        experts: list[jax.Array] = []
        for layer, kind in enumerate(a.layers):
            backend = CachedBackend(a, layer, compute, self.kernel, self.cache_shape, cache, rows, tokens)
            embedding = None if layer_embeddings is None else layer_embeddings[layer]
            inputs = BlockInputs(backend, compute, positions_for(kind, layer in a.sliding_layers), active, embedding)
            block = getattr(self._with_layer(weights, layer), a.stack_of(layer)[0])
            x, choice = block(constrain(x, self.mesh, "batch", "tokens"), inputs)
            if choice:
                experts.append(choice.experts)
        return cache, x, experts

    def _with_layer(self, weights: dict[str, Any], layer: int) -> Transformer:
        """The model with that layer's weights in place of their stack. Any other stack gets its first layer's."""

        def array_for(name: str) -> jax.Array:
            layers = self.network.described[name].layers
            if not layers:
                return weights[name]
            index = layers.index(layer) if layer in layers else 0
            return weights[name][index]

        return self.network.bind({name: array_for(name) for name in weights})

    def _logits(self, weights: dict[str, Any], hidden: jax.Array) -> jax.Array:
        logits = self._with_layer(weights, 0).logits(hidden, self.rollout.temperature)
        # Split by vocabulary first, so that the compiler gathers the logits and not the output weight.
        logits = constrain(logits, self.mesh, "batch", "tokens", "vocab")
        return constrain(logits, self.mesh, "batch", "slots")

    def _sample(self, slots: Slots, logits: jax.Array) -> tuple[Slots, jax.Array]:
        """Draws a token in each slot. Gives the slots for the next step, and the tokens' log-probabilities."""
        greedy = slots.logit_scale == 0
        active = slots.room > 0
        scale = jnp.where(greedy, 1, slots.logit_scale)
        logits = truncate(logits, self.rollout.top_k, self.rollout.top_p, scale)
        seeds = jax.random.wrap_key_data(slots.seed, impl="threefry2x32")
        keys = jax.vmap(jax.vmap(jax.random.fold_in))(seeds, slots.sampled_count)  # Over shards, and over slots.
        token, logprob = jax.vmap(jax.vmap(draw))(logits, keys, greedy)
        is_stop = jnp.isin(token, jnp.array(self.stop_ids, jnp.int32))
        next_slots = slots._replace(
            room=jnp.where(is_stop, 0, slots.room - active),
            token=token,
            position=slots.position + active,
            sampled_count=slots.sampled_count + active,
        )
        return next_slots, logprob


def draw(logits: jax.Array, key: jax.Array, greedy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One token from [vocabulary] logits, and its log-probability.

    It draws a block of the vocabulary and then a token within it. That is the same distribution as drawing once, but
    needs only about 2 * sqrt(vocabulary) random numbers.
    """
    size = 1 << math.ceil(math.log2(len(logits)) / 2)
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    peaks = blocks.max(-1)
    block_logits = jnp.log(jnp.exp(blocks - peaks.max()).sum(-1)) + peaks.max()  # Each block's log-sum-exp.
    block_key, token_key = jax.random.split(key)
    block = jnp.where(greedy, peaks.argmax(), jax.random.categorical(block_key, block_logits))
    offset = jnp.where(greedy, blocks[block].argmax(), jax.random.categorical(token_key, blocks[block]))
    return block * size + offset, blocks[block, offset] - jax.nn.logsumexp(block_logits)

"""The JAX sampler's device side: one function that fills the cache, and one that decodes. The host keeps all else."""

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
from jaxrlhf.engines.jax.choice import draw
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
    token: Any  # The next to go through the model. At first, the prompt's last.
    position: Any  # That token's.
    sampled: Any  # How many tokens it has sampled so far, which with the seed decides its random numbers.
    seed: Any  # [shards, slots, 2]
    logit_scale: Any  # 0 stands for the likeliest token.


class Sampled(NamedTuple):
    lengths: Any  # [shards, slots]
    ids: Any  # [shards, slots, steps]
    logprobs: Any
    routing: Any = None  # [shards, slots, steps, layers, experts], if it is to be replayed.


@dataclass(frozen=True)
class Decoding:
    network: Network
    mesh: Mesh  # The same devices as the network's, with no weight but experts split over the batch axes.
    rollout: config.Rollout
    stop_ids: Sequence[int]
    cache: CacheShape
    kernel: str  # For paged attention.

    @property
    def shards(self) -> int:
        return batch_shards(self.mesh)

    @functools.cached_property
    def pools(self) -> list[PoolShape]:
        return self.cache.pools(self.network.architecture)

    @property
    def in_lockstep(self) -> bool:
        """Whether results must come in the order of their lengths."""
        return bool(self.rollout.extra_prompts) and not self.rollout.has_turns

    def logit_scale(self, temperature: float) -> float:
        """Logits come at the rollout's temperature, by the trainer's own arithmetic. This takes them to another."""
        return temperature and self.rollout.temperature / temperature

    def abstract_weights(self) -> dict[str, Any]:
        """A copy in the compute precision, with an array for each layer: slicing a stack would copy at each token."""
        network = self.network

        def laid_out(name: str, weight: jax.ShapeDtypeStruct) -> Any:
            own = network.described[name]
            axes = tuple(None if axis in ("hidden", "expert_hidden") else axis for axis in own.axes)
            dtype = network.compute_dtype(name, weight.dtype)
            described = abstract_array(self.mesh, own.shape, dtype, axes)
            return (described,) * len(own.layers) if own.layers else described

        return {name: laid_out(name, weight) for name, weight in network.shapes.items()}

    def abstract_cache(self) -> Cache:
        (pages, states, group_keys), dtype = Cache({}, {}, {}), self.network.compute.dtype
        for pool in self.pools:
            kv_heads = exchange_of(self.network.architecture, pool.layers[0], self.cache, self.mesh).spread_heads
            _, width = stored_sizes(self.kernel, pool.heads[1], is_latent=bool(self.network.architecture.latent))
            shape = (self.shards, pool.pages, kv_heads, self.cache.page, width)
            pages |= dict.fromkeys(pool.layers, abstract_array(self.mesh, shape, dtype, BY_HEAD))
        for number, layer in enumerate(self.network.architecture.layers):
            if spec := layer.delta:
                heads = Exchange(self.mesh, spec.value_heads).spread_heads
                shape = (self.shards, self.cache.states, heads, spec.key_dim, spec.value_dim)
                history = self._per_shard(self.cache.states, spec.kernel - 1, spec.channels, dtype=dtype)
                states[number] = State(history, abstract_array(self.mesh, shape, jnp.float32, BY_HEAD))
            if selection := layer.selection:
                history = self._per_shard(self.cache.states, selection.group - 1, selection.head_dim, dtype=dtype)
                states[number] = State(history, None)
            if selection := layer.selection_among(self.cache.longest):
                in_page = math.ceil(self.cache.page / selection.group)
                group_keys[number] = self._per_shard(self.cache.pages, in_page, selection.head_dim, dtype=dtype)
        return Cache(pages, states, group_keys)

    def abstract_rows(self, rows: int, groups: int, readers: int) -> Rows:
        each, tables = self._per_shard(rows), self._per_shard(rows, len(self.pools), self.cache.table_width)
        return Rows(tables, each, self._per_shard(groups, readers), each, each, each)

    def abstract_tokens(self, chunks: int, size: int) -> Tokens:
        return Tokens(*(self._per_shard(chunks, size, dtype=dtype) for dtype in (jnp.int32, jnp.int32, bool)))

    def abstract_slots(self, slots: int) -> Slots:
        count, seed = self._per_shard(slots), self._per_shard(slots, 2, dtype=jnp.uint32)
        return Slots(count, count, count, count, seed, self._per_shard(slots, dtype=jnp.float32))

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
        return self._run_layers(weights, cache, rows, tokens)[0]

    def decode(
        self, weights: dict[str, Any], cache: Cache, rows: Rows, slots: Slots, leave_active: jax.Array
    ) -> tuple[Cache, Sampled]:
        """Takes `cache.steps` decoding steps, or fewer if by then no more than `leave_active` slots are still going."""

        def goes_on(state: tuple[Any, ...]) -> jax.Array:
            step, slots, *_ = state
            return (step < self.cache.steps) & ((slots.room > 0).sum() > leave_active)

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            step, slots, cache, sampled = state
            tokens = Tokens(*(x[..., None] for x in (slots.token, slots.position, slots.room > 0)))
            cache, x, experts = self._run_layers(weights, cache, rows, tokens)
            slots, logprob = self._sample(slots, self._logits(weights, x))
            new = slots.token, logprob, jnp.stack(experts, 2).astype(jnp.int16) if self.rollout.replay_routing else None
            return step + 1, slots, cache, jax.tree.map(lambda all, own: all.at[:, :, step].set(own), sampled, new)

        shape, per_token = (*slots.room.shape, self.cache.steps), self.network.architecture.routing_shape
        routing = jnp.zeros((*shape, *per_token), jnp.int16) if self.rollout.replay_routing else None
        working = cache._replace(states=recurrence.into_slots(cache.states, rows))
        start = 0, slots, working, (jnp.zeros(shape, jnp.int32), jnp.zeros(shape), routing)
        with jax.named_scope(DECODE_LOOP):
            _, after, working, sampled = jax.lax.while_loop(goes_on, advance, start)
        states = recurrence.back_from_slots(cache.states, working.states, rows)
        return working._replace(states=states), Sampled(after.sampled - slots.sampled, *sampled)

    def _logits(self, weights: dict[str, Any], x: jax.Array) -> jax.Array:
        # Split first, so that the compiler gathers the logits and not the output weight.
        logits = self._with_layer(weights, 0).logits(x, self.rollout.temperature)
        return constrain(constrain(logits, self.mesh, "batch", "tokens", "vocab"), self.mesh, "batch", "slots")

    def _with_layer(self, weights: dict[str, Any], layer: int) -> Transformer:
        """The model with that layer in place of its stack."""

        def own(name: str) -> jax.Array:
            layers = self.network.described[name].layers
            return weights[name][layers.index(layer) if layer in layers else 0] if layers else weights[name]

        return self.network.bind({name: own(name) for name in weights})

    def _run_layers(
        self, weights: dict[str, Any], cache: Cache, rows: Rows, tokens: Tokens
    ) -> tuple[Cache, jax.Array, list[jax.Array]]:
        """Also gives the last layer's output, and the experts that each mixture chose."""
        a, cache, experts = self.network.architecture, Cache(*map(dict, cache)), []
        compute = dataclasses.replace(self.network.compute, mesh=self.mesh)
        ids, places, active = (x.reshape(self.shards, -1) for x in tokens)
        x, own_embeddings = self._with_layer(weights, 0).embed(ids, places)
        positions = functools.cache(functools.partial(Positions.of, places))
        for layer, kind in enumerate(a.layers):
            backend = CachedBackend(a, layer, compute, self.kernel, self.cache, cache, rows, tokens)
            own_embedding = None if own_embeddings is None else own_embeddings[layer]
            inputs = BlockInputs(backend, compute, positions(kind, layer in a.sliding_layers), active, own_embedding)
            block = getattr(self._with_layer(weights, layer), a.stack_of(layer)[0])
            x, choice = block(constrain(x, self.mesh, "batch", "tokens"), inputs)
            experts += [choice.experts] if choice else []
        return cache, x, experts

    def _sample(self, slots: Slots, logits: jax.Array) -> tuple[Slots, jax.Array]:
        rollout, greedy, active = self.rollout, slots.logit_scale == 0, slots.room > 0
        logits = truncate(logits, rollout.top_k, rollout.top_p, jnp.where(greedy, 1, slots.logit_scale))
        keys = jax.vmap(jax.vmap(jax.random.fold_in))(
            jax.random.wrap_key_data(slots.seed, impl="threefry2x32"), slots.sampled
        )
        token, logprob = jax.vmap(jax.vmap(draw))(logits, keys, greedy)
        room = jnp.where(jnp.isin(token, jnp.array(self.stop_ids, jnp.int32)), 0, slots.room - active)
        moved_on = {"position": slots.position + active, "sampled": slots.sampled + active}
        return slots._replace(room=room, token=token, **moved_on), logprob

"""The JAX sampler's device side: the functions that fill the cache and decode. All else is the host's to keep."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import most_sequences
from jaxrlhf.models.block import BlockInputs
from jaxrlhf.models.mixers.attention import Positions
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import truncate
from jaxrlhf.rollout.jax import recurrence
from jaxrlhf.rollout.jax.cache import (
    Admission,
    Cache,
    CacheShape,
    NewPages,
    PageLists,
    PageTable,
    Pool,
    PoolShape,
    State,
    store_pages,
    swap_pages,
)
from jaxrlhf.rollout.jax.choice import draw
from jaxrlhf.rollout.jax.mixing import HEAD_AXES, POOL_AXES, CachedMixing, on_each_device
from jaxrlhf.rollout.jax.paged_attention import Readers
from jaxrlhf.runtime.mesh import abstract_array, batch_shards, constrain

DECODE_LOOP = "decode_steps"  # Its name in profiles and in compiled programs.
PAGES_AT_A_TIME = 256  # That one call stores.


class Slots(NamedTuple):
    """The sequences that a burst decodes, each array [shards, slots]."""

    room: Any  # How many more tokens it may sample. 0 in an unused slot.
    token: Any  # The next to go through the model. At first, the prompt's last.
    position: Any  # That token's.
    shared: Any  # How many of its first tokens are in shared pages.
    sampled: Any  # How many tokens it has sampled so far, which with the seed decides its random numbers.
    seed: Any  # [shards, slots, 2]
    sharpness: Any  # Multiplies the logits. 0 stands for the likeliest token.
    row: Any  # Where its recurrent state is kept.


class Extension(NamedTuple):
    """Tokens to append to sequences that have pages, each array [shards, chunks * tokens of a chunk]."""

    token: Any
    active: Any
    position: Any
    shared: Any
    rows: Any  # [shards, chunks]


class Burst(NamedTuple):
    lengths: Any  # [shards, slots]
    ids: Any  # [shards, slots, burst]
    logprobs: Any
    routing: Any = None  # [shards, slots, burst, layers, experts], if it is to be replayed.


@dataclass(frozen=True)
class Decoding:
    network: Network
    mesh: Mesh  # The same devices as the network's, with no weight but experts split over the batch axes.
    rollout: config.Rollout
    stop_ids: Sequence[int]
    cache: CacheShape

    @property
    def shards(self) -> int:
        return batch_shards(self.mesh)

    @functools.cached_property
    def pools(self) -> list[PoolShape]:
        return self.cache.pools(self.network.architecture)

    def sharpness(self, temperature: float) -> float:
        """Logits come at the rollout's temperature, by the trainer's own arithmetic. This takes them to another."""
        return temperature and self.rollout.temperature / temperature

    def abstract_weights(self) -> dict[str, Any]:
        """A copy in the compute precision, with an array for each layer: slicing a stack would copy at each token."""
        network = self.network

        def laid_out(name: str, weight: jax.ShapeDtypeStruct) -> Any:
            own, dtype = network.described[name], network.compute_dtype(name, weight.dtype)
            described = abstract_array(
                self.mesh, own.shape, dtype, tuple(None if x == "hidden" else x for x in own.axes)
            )
            return (described,) * len(own.layers) if own.layers else described

        return {name: laid_out(name, weight) for name, weight in network.shapes.items()}

    def abstract_cache(self) -> Cache:
        shapes = [(self.shards, len(p.layers), p.pages, p.heads[0], self.cache.page, p.heads[1]) for p in self.pools]
        pools = [Pool(*[abstract_array(self.mesh, x, self.network.compute.dtype, POOL_AXES)] * 2) for x in shapes]
        return Cache(pools, self._abstract_states(self.mesh, self.shards, self.cache.rows))

    def abstract_prefilled(self, batch: Microbatch) -> Cache:
        mesh, dtype, (lines, size) = self.network.mesh, self.network.compute.dtype, batch.token_ids.shape
        shapes = [(len(pool.layers), lines, size, *pool.heads) for pool in self.pools]
        pools = [Pool(*[abstract_array(mesh, shape, dtype, (None, *HEAD_AXES))] * 2) for shape in shapes]
        return Cache(pools, self._abstract_states(mesh, lines, most_sequences(size, recurrence.PREFILL_SPACING)))

    def _abstract_states(self, mesh: Mesh, *rows: int) -> recurrence.States:
        specs = {number: layer.delta for number, layer in enumerate(self.network.architecture.layers) if layer.delta}
        return {
            number: State(
                abstract_array(mesh, (*rows, x.kernel - 1, x.channels), self.network.compute.dtype, ("batch",)),
                abstract_array(mesh, (*rows, x.value_heads, x.key_dim, x.value_dim), jnp.float32, HEAD_AXES),
            )
            for number, x in specs.items()
        }

    def abstract_admission(self) -> Admission:
        of = self._per_shard
        pages = NewPages(of(), of(PAGES_AT_A_TIME), of(PAGES_AT_A_TIME, self.cache.page))
        return Admission([pages] * len(self.pools), of(self.cache.rows))

    def abstract_tables(self, slots: int) -> list[Any]:
        of, cache = self._per_shard, self.cache
        if self.rollout.has_turns:
            return self._abstract_lists(slots, cache.groups, cache.readers)
        own_pages = of(slots, cache.pages_for(cache.longest))
        return [
            PageTable(of(pages, 2), of(), of(), of(), of(pages, cache.readers), of(pages), own_pages)
            for pages in (pool.pages for pool in self.pools)
        ]

    def abstract_extension(self) -> tuple[list[PageLists], Extension]:
        chunks, size = self.cache.extension
        count, active = self._per_shard(chunks * size), self._per_shard(chunks * size, dtype=bool)
        return self._abstract_lists(chunks, chunks, 1), Extension(count, active, count, count, self._per_shard(chunks))

    def _abstract_lists(self, rows: int, prompts: int, readers: int) -> list[PageLists]:
        of, pages = self._per_shard, self.cache.pages_for(self.cache.longest)
        return [PageLists(of(rows, pages), of(prompts, pages), of(prompts, readers), of(rows)) for _ in self.pools]

    def abstract_slots(self, slots: int) -> Slots:
        count, seed = self._per_shard(slots), self._per_shard(slots, 2, dtype=jnp.uint32)
        return Slots(count, count, count, count, count, seed, self._per_shard(slots, dtype=jnp.float32), count)

    def _per_shard(self, *shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return abstract_array(self.mesh, (self.shards, *shape), dtype, ("batch",))

    def lay_out(self, weights: Weights) -> dict[str, Any]:
        cast = {name: w.astype(self.network.compute_dtype(name, w.dtype)) for name, w in weights.items()}
        return {name: jnp.unstack(w) if self.network.described[name].layers else w for name, w in cast.items()}

    def prefill(self, weights: Weights, batch: Microbatch) -> Cache:
        """Runs packed prompts in the training layout. Beside cuDNN, JAX allows a program no second mesh."""
        a, sequences = self.network.architecture, most_sequences(batch.size, recurrence.PREFILL_SPACING)
        kept = self.network.bind(weights).run_layers(batch, sequences)[1]

        def of_pool(pool: PoolShape, part: str) -> jax.Array:
            chosen = {name: np.isin(stack.layers, pool.layers) for name, stack in a.stacks.items()}
            return jnp.concatenate([kept[x][part][... if own.all() else own] for x, own in chosen.items() if own.any()])

        places = {number: a.stack_of(number) for number, layer in enumerate(a.layers) if layer.delta}
        states = {n: State(*(kept[name][part][row] for part in State._fields)) for n, (name, row) in places.items()}
        return Cache([Pool(*(of_pool(pool, part) for part in Pool._fields)) for pool in self.pools], states)

    def store(self, cache: Cache, prefilled: Cache, admission: Admission) -> Cache:
        pools = []
        for shape, pool, keys, pages in zip(self.pools, cache.pools, prefilled.pools, admission.pages, strict=True):
            lines = Pool(*(x.reshape(len(x), self.shards, -1, *x.shape[3:]).swapaxes(0, 1) for x in keys))
            store = on_each_device(store_pages, self.mesh, shape.heads[0], (POOL_AXES, POOL_AXES, ("batch",)))
            pools.append(store(pool, lines, pages))
        states = jax.tree.map(lambda x: x.reshape(self.shards, -1, *x.shape[2:]), prefilled.states)
        return Cache(pools, recurrence.replaced(cache.states, states, admission.states))

    def extend(self, weights: dict[str, Any], cache: Cache, lists: list[PageLists], new: Extension) -> Cache:
        """Takes in what has answered a turn."""
        readers = Readers(new.active, new.position, new.shared)
        return self._run_layers(weights, cache, lists, new.token, readers, new.rows)[0]

    def decode(
        self, weights: dict[str, Any], cache: Cache, tables: list[Any], slots: Slots, leave_active: jax.Array
    ) -> tuple[Cache, Burst]:
        """Samples a burst of tokens, or fewer if by then no more than `leave_active` slots are still going."""

        def swapped(shape: PoolShape, pool: Pool, table: PageTable) -> Pool:
            return on_each_device(swap_pages, self.mesh, shape.heads[0], (POOL_AXES, ("batch",)))(pool, table)

        def goes_on(state: tuple[Any, ...]) -> jax.Array:
            return (state[0] < self.cache.burst) & ((state[1].room > 0).sum() > leave_active)

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            step, slots, cache, sampled = state
            readers = Readers(slots.room > 0, slots.position, slots.shared)
            cache, x, experts = self._run_layers(weights, cache, tables, slots.token, readers)
            slots, logprob = self._sample(slots, self._logits(weights, x))
            new = slots.token, logprob, jnp.stack(experts, 2).astype(jnp.int16) if self.rollout.replay_routing else None
            return step + 1, slots, cache, jax.tree.map(lambda all, own: all.at[:, :, step].set(own), sampled, new)

        shape, per_token = (*slots.room.shape, self.cache.burst), self.network.architecture.routing_shape
        routing = jnp.zeros((*shape, *per_token), jnp.int16) if self.rollout.replay_routing else None
        pools = cache.pools if self.rollout.has_turns else list(map(swapped, self.pools, cache.pools, tables))
        working = Cache(pools, recurrence.in_slots(cache.states, slots.row, slots.position))
        start = 0, slots, working, (jnp.zeros(shape, jnp.int32), jnp.zeros(shape), routing)
        with jax.named_scope(DECODE_LOOP):
            _, after, working, sampled = jax.lax.while_loop(goes_on, advance, start)
        states = recurrence.back_in_rows(cache.states, working.states, slots.row, slots.room > 0)
        return Cache(working.pools, states), Burst(after.sampled - slots.sampled, *sampled)

    def _logits(self, weights: dict[str, Any], x: jax.Array) -> jax.Array:
        # Split first, so that the compiler gathers the logits and not the output weight.
        logits = self._with_layer(weights, 0).logits(x, self.rollout.temperature)
        return constrain(constrain(logits, self.mesh, "batch", None, "vocab"), self.mesh, "batch", "slots")

    def _with_layer(self, weights: dict[str, Any], layer: int) -> Transformer:
        """The model with that layer in place of its stack."""

        def own(arrays: Any, layers: tuple[int, ...]) -> jax.Array:
            return arrays[layers.index(layer) if layer in layers else 0] if layers else arrays

        return self.network.bind({name: own(x, self.network.described[name].layers) for name, x in weights.items()})

    def _run_layers(
        self,
        weights: dict[str, Any],
        cache: Cache,
        tables: list[Any],
        tokens: jax.Array,
        readers: Readers,
        chunk_rows: jax.Array | None = None,
    ) -> tuple[Cache, jax.Array, list[jax.Array]]:
        """Also gives the last layer's output, and the experts that each mixture chose."""
        a, cache, experts = self.network.architecture, Cache(list(cache.pools), dict(cache.states)), []
        compute = dataclasses.replace(self.network.compute, mesh=self.mesh)
        x, own_embeddings = self._with_layer(weights, 0).embed(tokens, readers.position)
        positions = functools.cache(functools.partial(Positions.of, readers.position))
        for layer, kind in enumerate(a.layers):
            mixing = CachedMixing(a, layer, compute, self.cache, cache, tables, readers, chunk_rows)
            own_embedding = None if own_embeddings is None else own_embeddings[layer]
            inputs = BlockInputs(
                mixing, compute, positions(kind, layer in a.sliding_layers), readers.active, own_embedding
            )
            block = getattr(self._with_layer(weights, layer), a.stack_of(layer)[0])
            x, choice = block(constrain(x, self.mesh, "batch"), inputs)
            experts += [choice.experts] if choice else []
        return cache, x, experts

    def _sample(self, slots: Slots, logits: jax.Array) -> tuple[Slots, jax.Array]:
        rollout, greedy, active = self.rollout, slots.sharpness == 0, slots.room > 0
        logits = truncate(logits * jnp.where(greedy, 1, slots.sharpness)[..., None], rollout.top_k, rollout.top_p)
        keys = jax.vmap(jax.vmap(jax.random.fold_in))(
            jax.random.wrap_key_data(slots.seed, impl="threefry2x32"), slots.sampled
        )
        token, logprob = jax.vmap(jax.vmap(draw))(logits, keys, greedy)
        room = jnp.where(jnp.isin(token, jnp.array(self.stop_ids, jnp.int32)), 0, slots.room - active)
        moved_on = {"position": slots.position + active, "sampled": slots.sampled + active}
        return slots._replace(room=room, token=token, **moved_on), logprob

"""The JAX sampler's device side: the functions that fill the cache and decode. All else is the host's to keep."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.models.network import Network, Weights, is_stacked
from jaxrlhf.models.patterns import Pattern
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import truncate
from jaxrlhf.rollout.jax.cache import (
    CacheShape,
    NewPages,
    PageLists,
    PageTable,
    Pool,
    PoolShape,
    store_pages,
    swap_pages,
)
from jaxrlhf.rollout.jax.choice import draw
from jaxrlhf.rollout.jax.ordered_attention import OrderedAttention
from jaxrlhf.rollout.jax.paged_attention import PagedAttention, Readers
from jaxrlhf.runtime.mesh import Axes, abstract_array, batch_shards, constrain, sharding

DECODE_LOOP = "decode_steps"  # Its name in profiles and in compiled programs.
PAGES_AT_A_TIME = 256  # That one call stores.

_POOL_AXES: Axes = ("batch", None, None, "heads")
_HEAD_AXES: Axes = ("batch", None, "heads")


class Slots(NamedTuple):
    """The sequences that a burst decodes, each array [shards, slots]."""

    room: Any  # How many more tokens it may sample. 0 in an unused slot.
    token: Any  # The next to go through the model. At first, the prompt's last.
    position: Any  # That token's.
    shared: Any  # How many of its first tokens are in shared pages.
    sampled: Any  # How many tokens it has sampled so far, which with the seed decides its random numbers.
    seed: Any  # [shards, slots, 2]
    sharpness: Any  # Multiplies the logits. 0 stands for the likeliest token.


class Extension(NamedTuple):
    """Tokens to append to sequences that have pages, each array [shards, chunks * tokens of a chunk]."""

    token: Any
    active: Any
    position: Any
    shared: Any


class Burst(NamedTuple):
    lengths: Any  # [shards, slots]
    ids: Any  # [shards, slots, burst]
    logprobs: Any


@dataclass(frozen=True)
class Decoding:
    network: Network
    mesh: Mesh  # The same devices as the network's, with no weight split over the batch axes.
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
            skip, dtype = int(is_stacked(name)), network.compute_dtype(name, weight.dtype)
            described = abstract_array(self.mesh, weight.shape[skip:], dtype, network.axes[name][skip:])
            return (described,) * weight.shape[0] if skip else described

        return {name: laid_out(name, weight) for name, weight in network.shapes.items()}

    def abstract_pools(self) -> list[Pool]:
        a, dtype = self.network.architecture, self.network.compute.dtype
        shapes = [
            (self.shards, len(p.layers), p.pages, a.num_kv_heads, self.cache.page, a.head_dim) for p in self.pools
        ]
        return [Pool(*[abstract_array(self.mesh, shape, dtype, _POOL_AXES)] * 2) for shape in shapes]

    def abstract_prefilled(self, batch: Microbatch) -> Pool:
        network, a = self.network, self.network.architecture
        shape = (a.num_layers, *batch.token_ids.shape, a.num_kv_heads, a.head_dim)
        return Pool(*[abstract_array(network.mesh, shape, network.compute.dtype, (None, *_HEAD_AXES))] * 2)

    def abstract_new_pages(self) -> list[NewPages]:
        of = self._per_shard
        return [NewPages(of(), of(PAGES_AT_A_TIME), of(PAGES_AT_A_TIME, self.cache.page)) for _ in self.pools]

    def abstract_tables(self, slots: int) -> list[Any]:
        of, cache = self._per_shard, self.cache
        if self.rollout.has_turns:
            return self._abstract_lists(slots, cache.groups, cache.readers)
        own_pages = of(slots, cache.pages_for(cache.longest))
        return [
            PageTable(of(pages, 2), of(), of(), of(), of(pages, cache.readers), of(pages), own_pages)
            for *_, pages in self.pools
        ]

    def abstract_extension(self) -> tuple[list[PageLists], Extension]:
        chunks, size = self.cache.extension
        count, active = self._per_shard(chunks * size), self._per_shard(chunks * size, dtype=bool)
        return self._abstract_lists(chunks, chunks, 1), Extension(count, active, count, count)

    def _abstract_lists(self, rows: int, prompts: int, readers: int) -> list[PageLists]:
        of, pages = self._per_shard, self.cache.pages_for(self.cache.longest)
        return [PageLists(of(rows, pages), of(prompts, pages), of(prompts, readers), of(rows)) for _ in self.pools]

    def abstract_slots(self, slots: int) -> Slots:
        count, seed = self._per_shard(slots), self._per_shard(slots, 2, dtype=jnp.uint32)
        return Slots(count, count, count, count, count, seed, self._per_shard(slots, dtype=jnp.float32))

    def _per_shard(self, *shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return abstract_array(self.mesh, (self.shards, *shape), dtype, ("batch",))

    def lay_out(self, weights: Weights) -> dict[str, Any]:
        cast = {name: w.astype(self.network.compute_dtype(name, w.dtype)) for name, w in weights.items()}
        return {name: jnp.unstack(weight) if is_stacked(name) else weight for name, weight in cast.items()}

    def prefill(self, weights: Weights, batch: Microbatch) -> Pool:
        """Runs packed prompts in the training layout. Beside cuDNN, JAX allows a program no second mesh."""
        return Pool(*self.network.bind(weights).run_layers(batch, keep_keys=True)[1])

    def store(self, pools: list[Pool], prefilled: Pool, new: list[NewPages]) -> list[Pool]:
        lines = Pool(*(x.reshape(len(x), self.shards, -1, *x.shape[3:]).swapaxes(0, 1) for x in prefilled))
        return [
            self._on_each_device(functools.partial(store_pages, shape.layers), (_POOL_AXES, _POOL_AXES, ("batch",)))(
                pool, lines, pages
            )
            for shape, pool, pages in zip(self.pools, pools, new, strict=True)
        ]

    def extend(self, weights: dict[str, Any], pools: list[Pool], lists: list[PageLists], new: Extension) -> list[Pool]:
        """Computes the keys and values of what has answered a turn."""
        return self._run_layers(weights, pools, lists, new.token, Readers(new.active, new.position, new.shared))[0]

    def decode(
        self, weights: dict[str, Any], pools: list[Pool], tables: list[Any], slots: Slots, leave_active: jax.Array
    ) -> tuple[list[Pool], Burst]:
        """Samples a burst of tokens, or fewer if by then no more than `leave_active` slots are still going."""
        swap = self._on_each_device(swap_pages, (_POOL_AXES, ("batch",)))
        ids = jnp.zeros((*slots.room.shape, self.cache.burst), jnp.int32)

        def goes_on(state: tuple[Any, ...]) -> jax.Array:
            return (state[0] < self.cache.burst) & ((state[1].room > 0).sum() > leave_active)

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            step, slots, pools, ids, logprobs = state
            pools, logits = self._next_logits(weights, pools, tables, slots)
            slots, logprob = self._sample(slots, logits)
            return step + 1, slots, pools, ids.at[..., step].set(slots.token), logprobs.at[..., step].set(logprob)

        start = (
            0,
            slots,
            pools if self.rollout.has_turns else list(map(swap, pools, tables)),
            ids,
            ids.astype(jnp.float32),
        )
        with jax.named_scope(DECODE_LOOP):
            _, after, pools, ids, logprobs = jax.lax.while_loop(goes_on, advance, start)
        return pools, Burst(after.sampled - slots.sampled, ids, logprobs)

    def _next_logits(
        self, weights: dict[str, Any], pools: list[Pool], tables: list[Any], slots: Slots
    ) -> tuple[list[Pool], jax.Array]:
        readers = Readers(slots.room > 0, slots.position, slots.shared)
        pools, x = self._run_layers(weights, pools, tables, slots.token, readers)
        # Split first, so that the compiler gathers the logits and not the output weight.
        logits = self._layer(weights, 0).logits(x, self.rollout.temperature)
        return pools, constrain(constrain(logits, self.mesh, "batch", None, "vocab"), self.mesh, "batch", "slots")

    def _layer(self, weights: dict[str, Any], layer: int) -> Transformer:
        return self.network.bind({name: each[layer] if is_stacked(name) else each for name, each in weights.items()})

    def _run_layers(
        self, weights: dict[str, Any], pools: list[Pool], tables: list[Any], tokens: jax.Array, readers: Readers
    ) -> tuple[list[Pool], jax.Array]:
        a, pools = self.network.architecture, list(pools)
        kernel = OrderedAttention if self.rollout.has_turns else PagedAttention

        def attend(layer: int, *qkv: jax.Array) -> tuple[jax.Array, None]:
            [kind] = [kind for kind, shape in enumerate(self.pools) if layer in shape.layers]
            shape, axes = self.pools[kind], (_POOL_AXES, ("batch",), ("batch",), *[_HEAD_AXES] * 3)
            pattern = Pattern(window=shape.window, softcap=a.attention_softcap)
            attention = kernel(self.cache, pattern, shape.layers.index(layer), self.network.compute.platform)
            on_each = self._on_each_device(attention, axes, (_POOL_AXES, _HEAD_AXES))
            pools[kind], heads = on_each(pools[kind], tables[kind], readers, *qkv)
            return heads, None

        models = [self._layer(weights, layer) for layer in range(a.num_layers)]
        rotations = {sliding: models[0].rotation(readers.position, sliding) for sliding in (False, True)}
        x = models[0].embed(tokens, readers.position)
        for layer, model in enumerate(models):
            x = constrain(x, self.mesh, "batch")
            x, _ = model.layers(x, rotations[layer in a.sliding_layers], functools.partial(attend, layer))
        return pools, x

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

    def _on_each_device(
        self, fn: Callable[..., Any], inputs: tuple[Axes, ...], outputs: tuple[Axes, ...] = ()
    ) -> Callable[..., Any]:
        """Runs `fn` on one shard's arrays, less their first axis. Without `outputs`, it gives a pool."""
        sizes = {"batch": self.shards, "heads": self.network.architecture.num_kv_heads, None: 1}

        def specs(all_axes: tuple[Axes, ...]) -> tuple[Any, ...]:
            return tuple(sharding(self.mesh, [sizes[axis] for axis in axes], axes).spec for axes in all_axes)

        def on_device(*arguments: Any) -> Any:
            return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], arguments)))

        out_specs = specs(outputs) or specs((_POOL_AXES,))[0]
        return jax.shard_map(on_device, mesh=self.mesh, in_specs=specs(inputs), out_specs=out_specs, check_vma=False)

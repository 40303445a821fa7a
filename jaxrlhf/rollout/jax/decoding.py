"""The JAX sampler's device side: slots with a KV cache, and the functions that fill and advance them.

A slot's cache holds its prompt, and then a ring of `max_new_tokens` cells. All slots write to the same cell of their
rings at each step, whenever they began, so the write is one slice updated in place.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.models.attention import take_tokens
from jaxrlhf.models.kernels import masked_attention
from jaxrlhf.models.network import Network, Weights, is_stacked
from jaxrlhf.models.truncation import truncate
from jaxrlhf.rollout.jax.choice import draw
from jaxrlhf.runtime.mesh import abstract_array, batch_shards, constrain

DECODE_LOOP = "decode_steps"  # Its name in profiles and in compiled programs.

Prefilled = tuple[Any, Any]  # Keys and values, each [layers, shards, tokens, kv_heads, head_dim].


class Cache(NamedTuple):
    keys: Any  # For each layer, [slots, kv_heads, cells, head_dim].
    values: Any
    positions: Any  # [slots, cells], and -1 in empty cells.
    clock: Any  # Decoding steps so far.


class Slots(NamedTuple):
    active: Any  # [slots]
    token: Any  # [slots]: the next to go through the model. At first, the prompt's last.
    position: Any  # [slots]: that token's.
    seed: Any  # [slots, 2]
    sharpness: Any  # [slots]: multiplies the logits. 0 stands for the likeliest token.
    length: Any  # [slots]
    ids: Any  # [slots, max_new_tokens]
    logprobs: Any  # [slots, max_new_tokens]


class Arrivals(NamedTuple):
    """The prompts of one microbatch, by the slot that each goes to."""

    arrives: Any  # [slots]
    token: Any
    position: Any
    seed: Any
    sharpness: Any
    sources: Any  # [slots, prompt_cells]: where each earlier token is in the microbatch, within the slot's shard.


@dataclass(frozen=True)
class Decoding:
    network: Network
    mesh: Mesh  # The same devices as the network's, with no weight split over the batch axes.
    rollout: config.Rollout
    stop_ids: Sequence[int]
    slots: int
    prompt_cells: int

    def abstract_weights(self) -> dict[str, Any]:
        """A copy in the compute precision, with an array for each layer: slicing a stack would copy at each token."""
        network = self.network

        def laid_out(name: str, weight: jax.ShapeDtypeStruct) -> Any:
            skip, dtype = int(is_stacked(name)), network.compute_dtype(name, weight.dtype)
            described = abstract_array(self.mesh, weight.shape[skip:], dtype, network.axes[name][skip:])
            return (described,) * weight.shape[0] if skip else described

        return {name: laid_out(name, weight) for name, weight in network.shapes.items()}

    def abstract_state(self) -> tuple[Cache, Slots]:
        a, replies = self.network.architecture, self.rollout.max_new_tokens
        cells = self.prompt_cells + replies
        shape = (self.slots, a.num_kv_heads, cells, a.head_dim)
        layers = (abstract_array(self.mesh, shape, self.network.compute.dtype, ("batch", "heads")),) * a.num_layers
        cache = Cache(layers, layers, self._per_slot(cells), abstract_array(self.mesh, (), jnp.int32))
        count = self._per_slot()
        return cache, Slots(
            active=self._per_slot(dtype=bool),
            token=count,
            position=count,
            seed=self._per_slot(2, dtype=jnp.uint32),
            sharpness=self._per_slot(dtype=jnp.float32),
            length=count,
            ids=self._per_slot(replies),
            logprobs=self._per_slot(replies, dtype=jnp.float32),
        )

    def abstract_prefilled(self, batch: BatchShape) -> Prefilled:
        network, a = self.network, self.network.architecture
        shape = (a.num_layers, batch.shards, batch.tokens, a.num_kv_heads, a.head_dim)
        keys = abstract_array(network.mesh, shape, network.compute.dtype, (None, "batch", None, "heads"))
        return keys, keys

    def abstract_arrivals(self) -> Arrivals:
        slots = self.abstract_state()[1]
        sources = self._per_slot(self.prompt_cells)
        return Arrivals(slots.active, slots.token, slots.position, slots.seed, slots.sharpness, sources)

    def sharpness(self, temperature: float) -> float:
        """Logits come at the rollout's temperature, by the trainer's own arithmetic. This takes them to another."""
        return temperature and self.rollout.temperature / temperature

    def _per_slot(self, *shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return abstract_array(self.mesh, (self.slots, *shape), dtype, ("batch",))

    def lay_out(self, weights: Weights) -> dict[str, Any]:
        cast = {name: w.astype(self.network.compute_dtype(name, w.dtype)) for name, w in weights.items()}
        return {name: jnp.unstack(weight) if is_stacked(name) else weight for name, weight in cast.items()}

    def prefill(self, weights: Weights, batch: Microbatch) -> Prefilled:
        """Runs packed prompts in the training layout. Beside cuDNN, JAX allows a program no second mesh."""
        return self.network.bind(weights).run_layers(batch, keep_keys=True)[1]

    def admit(self, cache: Cache, slots: Slots, prefilled: Prefilled, new: Arrivals) -> tuple[Cache, Slots]:
        """Copies each prompt's keys and values to its slots."""
        shards, (keys, values) = batch_shards(self.mesh), prefilled

        def arriving(fresh: Any, old: jax.Array) -> jax.Array:
            return jnp.where(new.arrives.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)

        def store(cells: jax.Array, packed: jax.Array) -> jax.Array:
            packed = constrain(packed.reshape(shards, -1, *packed.shape[2:]), self.mesh, "batch", None, "heads")
            prompts = take_tokens(packed, new.sources.reshape(shards, -1, self.prompt_cells))
            prompts = prompts.reshape(self.slots, *prompts.shape[2:]).swapaxes(1, 2)
            return jax.lax.dynamic_update_slice_in_dim(cells, arriving(prompts, cells[:, :, : self.prompt_cells]), 0, 2)

        cells = jnp.arange(cache.positions.shape[1])
        positions = arriving(jnp.where(cells < new.position[:, None], cells, -1), cache.positions)
        cache = Cache(
            tuple(map(store, cache.keys, keys)), tuple(map(store, cache.values, values)), positions, cache.clock
        )
        return cache, slots._replace(
            active=slots.active | new.arrives,
            token=arriving(new.token, slots.token),
            position=arriving(new.position, slots.position),
            seed=arriving(new.seed, slots.seed),
            sharpness=arriving(new.sharpness, slots.sharpness),
            length=arriving(0, slots.length),
        )

    def decode(
        self, weights: dict[str, Any], cache: Cache, slots: Slots, leave_active: jax.Array
    ) -> tuple[Cache, Slots]:
        """Samples tokens until no more than `leave_active` slots are still going."""

        def advance(state: tuple[Cache, Slots]) -> tuple[Cache, Slots]:
            cache, logits = self._next_logits(weights, *state)
            return cache, self._append(state[1], logits)

        with jax.named_scope(DECODE_LOOP):
            return jax.lax.while_loop(lambda state: state[1].active.sum() > leave_active, advance, (cache, slots))

    def _next_logits(self, weights: dict[str, Any], cache: Cache, slots: Slots) -> tuple[Cache, jax.Array]:
        a, arranged = self.network.architecture, self.network.compute.platform.arranges_products
        position = slots.position[:, None]
        cell = self.prompt_cells + cache.clock % self.rollout.max_new_tokens
        positions = jax.lax.dynamic_update_slice_in_dim(cache.positions, position, cell, axis=1)

        def attend(layer: int, query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
            keys = jax.lax.dynamic_update_slice_in_dim(cache.keys[layer], key.swapaxes(1, 2), cell, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(cache.values[layer], value.swapaxes(1, 2), cell, axis=2)
            visible = positions >= 0
            if layer in a.sliding_layers:
                visible &= position - positions < a.window
            heads = masked_attention(
                query.swapaxes(1, 2), keys, values, visible[:, None], a.attention_softcap, arranged
            )
            return heads.swapaxes(1, 2), (keys, values)

        models = [
            self.network.bind({name: weight[layer] if is_stacked(name) else weight for name, weight in weights.items()})
            for layer in range(a.num_layers)
        ]
        rotations = {sliding: models[0].rotation(position, sliding) for sliding in (False, True)}
        x, written = models[0].embed(slots.token[:, None], position), []
        for layer, model in enumerate(models):
            x = constrain(x, self.mesh, "batch")
            x, kept = model.layers(x, rotations[layer in a.sliding_layers], functools.partial(attend, layer))
            written.append(kept)
        keys, values = zip(*written, strict=True)
        # Split first, so that the compiler gathers the logits and not the output weight.
        logits = constrain(models[0].logits(x[:, 0], self.rollout.temperature), self.mesh, "batch", "vocab")
        logits = constrain(logits, self.mesh, "batch")
        return Cache(keys, values, positions, cache.clock + 1), logits

    def _append(self, slots: Slots, logits: jax.Array) -> Slots:
        rollout, greedy = self.rollout, slots.sharpness == 0
        logits *= jnp.where(greedy, 1, slots.sharpness)[:, None]
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.seed, impl="threefry2x32"), slots.length)
        token, logprob = jax.vmap(draw)(truncate(logits, rollout.top_k, rollout.top_p), keys, greedy)
        here = slots.active[:, None] & (jnp.arange(rollout.max_new_tokens) == slots.length[:, None])
        length = slots.length + slots.active
        stops = jnp.isin(token, jnp.array(self.stop_ids, jnp.int32)) | (length == rollout.max_new_tokens)
        return slots._replace(
            active=slots.active & ~stops,
            token=token,
            position=slots.position + slots.active,
            length=length,
            ids=jnp.where(here, token[:, None], slots.ids),
            logprobs=jnp.where(here, logprob[:, None], slots.logprobs),
        )

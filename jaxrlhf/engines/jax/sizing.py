"""Sizes the sampler from the memory that the models and optimisers leave free."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import round_up
from jaxrlhf.engines.jax.cache import CacheShape
from jaxrlhf.engines.jax.decoding import Decoding
from jaxrlhf.engines.jax.selecting import selecting_bytes
from jaxrlhf.errors import UserError
from jaxrlhf.kernels.paged.choice import KERNEL_PAGE, PagedUse, choose_paged
from jaxrlhf.kernels.proofs import PLAIN
from jaxrlhf.models.network import Network
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform

_USABLE = 0.8  # Of the free memory. The rest is for compiled code, fragmentation and what is not foreseen here.
_USUAL_LENGTH = 0.5  # The share of the longest completion that a slot should have pages for.
_TURN_STEPS = 8  # The decoding steps in a call, if episodes have turns.
_LEAST_CHUNK = 8  # In tokens.
# Groups thin out as their samples end, so the slots hold more of them than if all were full.
_GROUPS_PER_FULL_GROUP = 4
_LONG_COMPLETION = 128  # From this many tokens on, there may be a second decoding program.
_FEWER_SLOTS = 4  # That program has this many times fewer slots.
# Reading half of a layer of this size takes about as long as the two sums among devices that splitting it adds.
_LAYER_BYTES = 64 << 20
_MOST_SPLIT = 8  # The largest tensor size that is chosen for speed.


class Sizes(NamedTuple):
    decoding: Decoding
    slots: tuple[int, ...]  # In each shard, for each decoding program, from the most down.
    capacity: int  # The jobs of a shard that can hold pages.
    lookahead: int  # A job is admitted if there are pages for this many more tokens of every admitted job.
    chunks: int  # How many chunks one call prefills in each shard.
    chunk: int  # In tokens. It divides a page.

    def groups(self, slots: int) -> int:
        """The most groups that can read their shared pages in one decoding step."""
        return min(slots, _GROUPS_PER_FULL_GROUP * math.ceil(slots / self.decoding.cache_shape.readers))


def size_sampler(
    network: Network, rollout: config.Rollout, stop_ids: Sequence[int], context: Context, samples: int, prompts: Lengths
) -> Sizes:
    engine = rollout.engine
    devices = context.mesh.size
    assert isinstance(engine, config.JaxSampler)
    mesh_tensor = context.mesh.shape["tensor"]
    tensors = [size for size in range(mesh_tensor, devices + 1, mesh_tensor) if devices % size == 0]
    if engine.tensor and engine.tensor not in tensors:
        raise UserError(
            f"rollout.engine.tensor is {engine.tensor}. It must divide the {devices} devices and be a multiple "
            f"of mesh.tensor: one of {', '.join(map(str, tensors))}."
        )
    a = network.architecture
    heads = {(layer.num_heads, *layer.cached_heads) for layer in a.layers if not layer.delta}
    uses = {PagedUse(queries // keys, width, a.attention_softcap, bool(a.latent)) for queries, keys, width in heads}
    kernel = choose_paged(engine.attention, uses, network.compute.dtype, context)
    page = context.platform.page_tokens if kernel == PLAIN else KERNEL_PAGE
    steps = _steps_in_a_call(rollout, context.platform)
    one_page = CacheShape(prompts.longest + rollout.episode_tokens - 1, page, min(steps, rollout.max_new_tokens))
    if engine.tensor:
        tensors = [engine.tensor]
    layouts = []
    for tensor in tensors:
        # A larger tensor size than the mesh's already splits each sequence's work and cache further.
        further = tensor // mesh_tensor
        sequence = math.lcm(context.mesh.shape["sequence"], further) // further
        shards = devices // (sequence * tensor)
        expert = math.gcd(context.mesh.shape["expert"], shards)
        mesh = meshes.mesh_of(list(context.mesh.devices.flat), (shards // expert, 1, expert, sequence, tensor))
        decoding = Decoding(network, mesh, rollout, tuple(stop_ids), one_page, kernel)
        layouts.append(_Layout(decoding, engine, context, samples, prompts))
    # The smallest tensor size with memory for all the slots that it wants, or else the one with the most slots in all.
    chosen = max(
        layouts,
        key=lambda layout: math.inf if layout.affordable >= layout.wanted else layout.affordable * layout.shards,
    )
    for wider in layouts[layouts.index(chosen) + 1 :]:
        if chosen.is_slowed_by_its_weights and wider.splits_well:
            chosen = wider
    return chosen.sizes()


def _steps_in_a_call(rollout: config.Rollout, platform: Platform) -> int:
    if rollout.has_turns:  # An episode waits for a call's end to use its tools, and for another's to go on.
        return _TURN_STEPS
    # If it is the host that finds a completion's end, the rest of that call is wasted.
    least = 16 if rollout.stop or rollout.extra_prompts else platform.decoding_steps
    return min(max(rollout.max_new_tokens // 32, least), 64)


class _Layout:
    """The sampler at one tensor size. Counts are for one shard.

    `wanted` is the number of slots that it could use, and `affordable` is the number for which it has memory.
    """

    def __init__(
        self, decoding: Decoding, engine: config.JaxSampler, context: Context, samples: int, prompts: Lengths
    ) -> None:
        self._decoding = decoding
        self._engine = engine
        self._context = context
        self._prompts = prompts
        self._rollout = decoding.rollout
        self._cache_shape = decoding.cache_shape
        self._platform = context.platform
        self.shards = decoding.shards
        self._groups = math.ceil(samples / self._rollout.samples_per_prompt)
        most = math.ceil(engine.slots / self.shards) if engine.slots else self._platform.slots_per_shard
        self._readers = min(self._rollout.samples_per_prompt, most, math.ceil(samples / self.shards))
        self.wanted = min(self._sequences(self._groups), most)

        pages, states, group_keys = decoding.abstract_cache()
        self._page_bytes = [
            meshes.bytes_per_device([(pages[layer], group_keys.get(layer)) for layer in pool.layers])
            for pool in decoding.pools
        ]
        self._state_bytes = meshes.bytes_per_device(states)
        self._free = _USABLE * (context.device_bytes - sum(context.resident_bytes.values()))
        weight_bytes = meshes.bytes_per_device(decoding.abstract_weights())
        self._free -= weight_bytes + _working_bytes(decoding, context, self.wanted)
        usual_pages = self._pages(self.wanted, prompts.mean, _USUAL_LENGTH * self._rollout.episode_tokens)
        in_pages = sum(count * size for count, size in zip(usual_pages, self._page_bytes, strict=True))
        in_states = (self.wanted + self._states(self.wanted)) * self._state_bytes
        self.affordable = self.wanted * self._free / (in_pages + in_states)

    @property
    def is_slowed_by_its_weights(self) -> bool:
        layers = [arrays for arrays in self._decoding.abstract_weights().values() if isinstance(arrays, tuple)]
        each = meshes.bytes_per_device(layers) / self._decoding.network.architecture.num_layers
        return self._platform.name != "cpu" and each > _LAYER_BYTES

    @property
    def splits_well(self) -> bool:
        """Whether the cache is split too, and all samples still decode at once."""
        tensor = self._decoding.mesh.shape["tensor"]
        kv_heads = self._decoding.network.architecture.cached_heads[0]
        has_room = self._sequences(self._groups) <= min(self.affordable, self.wanted)
        most = 2 if self._rollout.has_turns else _MOST_SPLIT  # A sum over more devices may round by a row's place.
        return has_room and tensor <= most and kv_heads % tensor == 0

    def sizes(self) -> Sizes:
        rollout = self._rollout
        prompts = self._prompts
        completion = rollout.episode_tokens
        slots = self.wanted if self._engine.slots else max(min(self.wanted, int(self.affordable)), 1)
        capacity = self._capacity(slots)
        states = self._states(slots)

        # The pages of each pool with which no job would ever be evicted.
        has_own_prompts = rollout.environment_factory or rollout.agent  # Each episode may add to its group's prompt.
        unshared = prompts.longest if has_own_prompts else 0
        wishes = self._pages(capacity, prompts.longest - 1, unshared + completion)
        prefilled = self._cache_shape.longest if rollout.has_turns or rollout.extra_prompts else prompts.longest
        for number, pool in enumerate(self._decoding.pools):
            if pool.window:  # A sliding pool holds a whole prompt while it is prefilled.
                wishes[number] += self._cache_shape.pages_for(prefilled)

        limit = _most_pages(wishes, self._page_bytes, self._free - (slots + states) * self._state_bytes)
        if self._engine.cache_tokens:
            limit = self._engine.cache_tokens // (self.shards * self._cache_shape.page)
        elif self._platform.name == "cpu":  # It shares its memory with all else, and each page takes time to clear.
            likely_completion = min(completion, max(completion / 8, 512))
            likely_pages = self._pages(capacity, prompts.longest, unshared + likely_completion)
            limit = min(limit, max(likely_pages))
        pages = {
            "sliding_pages" if pool.window else "pages": max(min(wish, limit), self._cache_shape.table_width)
            for pool, wish in zip(self._decoding.pools, wishes, strict=True)
        }
        cache = dataclasses.replace(self._cache_shape, readers=self._readers, states=states, **pages)

        # Outside attention an empty slot costs as much as a busy one, so the last completions get their own program.
        # That one may round differently, so it is not used with turns, where tools' timing would choose the program.
        is_long = completion >= _LONG_COMPLETION and slots >= self._platform.slots_per_shard // _FEWER_SLOTS
        counts = (slots, slots // _FEWER_SLOTS) if is_long and not rollout.has_turns else (slots,)
        lookahead = max(2 * cache.page, completion // 32) if limit < max(wishes) else completion
        chunks, chunk = self._prefill(capacity)
        return Sizes(dataclasses.replace(self._decoding, cache_shape=cache), counts, capacity, lookahead, chunks, chunk)

    def _prefill(self, capacity: int) -> tuple[int, int]:
        """The chunks in a call, and their size. A prompt's last chunk is part empty, and so is a round's last call."""
        prompt = self._prompts.mean
        most = _prefill_tokens(self._decoding, self._context)
        chunk = min(max(1 << int(math.log2(prompt / 4 + 1)), _LEAST_CHUNK), self._cache_shape.page)
        at_once = math.ceil(capacity / self._readers * (prompt / chunk + 0.5))
        calls = math.ceil(at_once * chunk / most)
        is_refilled = self._rollout.has_turns or self._rollout.extra_prompts  # Then sampled tokens are prefilled too.
        chunks = max(most // chunk, 1) if is_refilled else math.ceil(at_once / calls)
        devices = self._decoding.mesh.shape["sequence"]  # They must divide a call's tokens.
        return round_up(chunks, devices // math.gcd(devices, chunk)), chunk

    def _capacity(self, slots: int) -> int:
        """How many jobs may hold pages."""
        rollout = self._rollout
        under_way = self._sequences(self._groups + rollout.extra_prompts)
        if rollout.extra_prompts or rollout.has_turns:
            return under_way
        return min(under_way, slots + max(self._readers, slots // 4))

    def _states(self, slots: int) -> int:
        """The size of the pool of recurrent states."""
        capacity = self._capacity(slots)
        states = capacity + 2  # One for each job, and the two that must be free to admit another.
        if self._rollout.has_turns:  # A snapshot from which each job's next turn goes on.
            states += capacity
        if self._readers > 1:  # A snapshot at the end of each group's prompt.
            states += math.ceil(capacity / self._readers)
        return states

    def _sequences(self, groups: int) -> int:
        """How many sequences one shard gets of so many groups. Those that share pages stay in one shard."""
        parts = groups * math.ceil(self._rollout.samples_per_prompt / self._readers)
        return self._readers * math.ceil(parts / self.shards)

    def _pages(self, sequences: int, prompt: float, completion: float) -> list[int]:
        """For each pool, the pages that so many sequences of these lengths hold."""

        def in_pool(window: int | None) -> int:
            if self._readers == 1:
                return sequences * self._cache_shape.pages_for(math.ceil(prompt + completion), window)
            own = sequences * self._cache_shape.pages_for(math.ceil(completion), window)
            shared = math.ceil(sequences / self._readers) * self._cache_shape.pages_for(math.ceil(prompt), window)
            return own + shared

        return [in_pool(pool.window) for pool in self._decoding.pools]


def _prefill_tokens(decoding: Decoding, context: Context) -> int:
    """The most tokens in one call of prefill. Between turns there are few at a time."""
    tokens = context.platform.prefill_tokens // (4 if decoding.rollout.has_turns else 1)
    return min(tokens * decoding.mesh.shape["sequence"], context.microbatch_tokens)


def _working_bytes(decoding: Decoding, context: Context, slots: int) -> float:
    """A rough count of what a prefill and a decoding step need beside the weights and the cache."""
    a = decoding.network.architecture
    itemsize = decoding.network.compute.dtype.itemsize
    per_token = 12 * a.hidden_size + 4 * a.residual_size + 3 * max(layer.active_mlp_size for layer in a.layers)
    active_experts = max(layer.experts.active if layer.experts else 0 for layer in a.layers)
    per_token += decoding.mesh.shape["expert"] * 2 * active_experts * a.hidden_size
    prefill = _prefill_tokens(decoding, context) * per_token * itemsize
    selecting = selecting_bytes(a, decoding.cache_shape, itemsize)
    return max(prefill / decoding.mesh.shape["sequence"] + selecting, 4 * 4 * slots * a.vocab_size)


def _most_pages(wishes: list[int], page_bytes: list[int], free: float) -> int:
    """The limit on each pool's pages with which all fit. A pool that wishes for fewer leaves the rest to the other."""
    (least_wish, its_page_bytes), *others = sorted(zip(wishes, page_bytes, strict=True))
    limit = free / sum(page_bytes)
    for _, other_page_bytes in others:
        limit = max(limit, (free - least_wish * its_page_bytes) / other_page_bytes)
    return int(limit)

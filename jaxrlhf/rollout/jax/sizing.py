"""Sizes the sampler from the memory that the models and optimisers leave free."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape, most_sequences, round_up
from jaxrlhf.errors import UserError
from jaxrlhf.models.network import Network, layer_parameters
from jaxrlhf.rollout.jax.cache import CacheShape
from jaxrlhf.rollout.jax.decoding import Decoding
from jaxrlhf.rollout.jax.recurrence import PREFILL_SPACING
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context

_USABLE = 0.8  # Of the free memory. The rest is for compiled code, fragmentation and what is not foreseen here.
_USUAL_LENGTH = 0.5  # The share of the longest completion that a slot should have pages for.
_CHUNK_SHARE = 1 / 64  # Of the slots' tokens at full length. Larger chunks read more in vain, and smaller take longer.
_BULK, _TURN_BURST, _EXTENSION_CHUNK = 4, 8, 16
_LONG_COMPLETION, _FEWER_SLOTS = 128, 4
# Reading half of a layer of this size takes about as long as the two sums among devices that splitting it adds.
_LAYER_BYTES, _MOST_SPLIT = 64 << 20, 8


class Sizes(NamedTuple):
    decoding: Decoding
    slots: tuple[int, ...]  # In each shard, for each decoding program, from the most down.
    rows: int  # The sequences of a shard that can hold pages.
    foresight: int  # A sequence is admitted if there are pages for so many more tokens of each.
    prefill: BatchShape
    reserve: int = 0  # Pages that only the oldest sequence may take.


def size_sampler(
    network: Network, rollout: config.Rollout, stop_ids: Sequence[int], context: Context, samples: int, prompts: Lengths
) -> Sizes:
    engine, devices = rollout.engine, context.mesh.size
    assert isinstance(engine, config.JaxSampler)
    step = context.mesh.shape["tensor"]
    tensors = [size for size in range(step, devices + 1, step) if devices % size == 0]
    if engine.tensor and engine.tensor not in tensors:
        raise UserError(
            f"rollout.engine.tensor is {engine.tensor}. It must divide the {devices} devices and be a multiple "
            f"of mesh.tensor: one of {', '.join(map(str, tensors))}."
        )
    least, most = context.platform.page_tokens
    page = min(max(1 << int(math.log2(rollout.episode_tokens / 16 + 1)), least), most)
    # An episode waits for a burst's end to call its tools, and for another's to go on.
    burst = min(_TURN_BURST if rollout.has_turns else max(page // 4, 16), rollout.max_new_tokens)
    if rollout.has_turns and rollout.stop and network.architecture.is_recurrent:
        burst = 1  # Only the host sees a stop string, and a state cannot take back the tokens that came after it.
    one_page = CacheShape(prompts.longest + rollout.episode_tokens - 1, page, burst, 1, pages=1, sliding_pages=1)
    layouts = []
    for tensor in [engine.tensor] if engine.tensor else tensors:
        expert = math.gcd(context.mesh.shape["expert"], devices // tensor)
        mesh = meshes.mesh_of(list(context.mesh.devices.flat), (devices // tensor // expert, 1, expert, tensor))
        layouts.append(
            _Layout(Decoding(network, mesh, rollout, tuple(stop_ids), one_page), engine, context, samples, prompts)
        )
    # The smallest tensor size that memory does not hold back, or else the one that it holds back the least.
    chosen = max(
        layouts,
        key=lambda layout: math.inf if layout.affordable >= layout.wanted else layout.affordable * layout.shards,
    )
    for wider in layouts[layouts.index(chosen) + 1 :]:
        chosen = wider if chosen.is_slowed_by_its_weights and wider.splits_well else chosen
    return chosen.sizes()


class _Layout:
    """The sampler at one tensor size. Counts are for one shard."""

    def __init__(
        self, decoding: Decoding, engine: config.JaxSampler, context: Context, samples: int, prompts: Lengths
    ) -> None:
        self._decoding, self._engine, self._context, self._prompts = decoding, engine, context, prompts
        self._rollout, self._cache, self._platform = decoding.rollout, decoding.cache, context.platform
        self.shards, self._groups = decoding.shards, math.ceil(samples / self._rollout.samples_per_prompt)
        most = math.ceil(engine.slots / self.shards) if engine.slots else self._platform.slots_per_shard
        self._readers = min(self._rollout.samples_per_prompt, most, math.ceil(samples / self.shards))
        self.wanted = min(self._sequences(self._groups), most)

        pools, states = decoding.abstract_cache()
        self._page_bytes, self._state_bytes = list(map(meshes.bytes_per_device, pools)), meshes.bytes_per_device(states)
        self._free = _USABLE * (context.device_bytes - sum(context.resident_bytes.values()))
        self._free -= meshes.bytes_per_device(decoding.abstract_weights()) + _working_bytes(
            decoding, context, self.wanted
        )
        usual = self._pages(self.wanted, prompts.mean, _USUAL_LENGTH * self._rollout.episode_tokens)
        in_states = (self.wanted + self._rows(self.wanted)) * self._state_bytes
        self.affordable = self.wanted * self._free / (sum(map(operator.mul, usual, self._page_bytes)) + in_states)

    @property
    def is_slowed_by_its_weights(self) -> bool:
        layers = [arrays for arrays in self._decoding.abstract_weights().values() if isinstance(arrays, tuple)]
        each = meshes.bytes_per_device(layers) / self._decoding.network.architecture.num_layers
        return self._platform.name != "cpu" and each > _LAYER_BYTES

    @property
    def splits_well(self) -> bool:
        """Whether the cache is split too, and all samples still decode at once."""
        tensor, kv_heads = self._decoding.mesh.shape["tensor"], self._decoding.network.architecture.num_kv_heads
        has_room = self._sequences(self._groups) <= min(self.affordable, self.wanted)
        return has_room and tensor <= _MOST_SPLIT and kv_heads % tensor == 0

    def sizes(self) -> Sizes:
        rollout, prompts, completion = self._rollout, self._prompts, self._rollout.episode_tokens
        slots = self.wanted if self._engine.slots else max(min(self.wanted, int(self.affordable)), 1)
        rows = self._rows(slots)
        unshared = prompts.longest * bool(rollout.environment_factory)  # Its `reset` may give each episode its own.
        wishes = self._pages(rows, prompts.longest - 1, unshared + completion)
        limit = _most_pages(wishes, self._page_bytes, self._free - (slots + rows) * self._state_bytes)
        if self._engine.cache_tokens:
            limit = self._engine.cache_tokens // (self.shards * self._cache.page)
        elif self._platform.name == "cpu":  # It shares its memory with all else, and each page takes time to clear.
            limit = min(limit, max(self._pages(rows, prompts.longest, unshared + max(completion / 4, 512))))
        cache, may_evict = self._cache_shape(slots, [min(wish, limit) for wish in wishes]), limit < max(wishes)
        cache = dataclasses.replace(cache, rows=rows)

        prefill = self._context.batch_shape(
            max(prompts.longest - 1, 1), prompts, self.shards * math.ceil(rows / self._readers)
        )
        if self._decoding.network.architecture.is_recurrent:
            prefill = dataclasses.replace(prefill, spacing=PREFILL_SPACING)
        if rollout.has_turns:
            return self._for_turns(Sizes(self._decoding, (slots,), rows, 0, prefill), cache, may_evict)
        if (may_evict or rollout.extra_prompts) and cache.longest > prefill.sizes[-1]:  # Completions are prefilled too.
            longest = round_up(cache.longest, self._platform.token_multiple)
            prefill = dataclasses.replace(prefill, others=(*prefill.others, longest))
        # Outside attention an empty slot costs as much as a busy one, so the last completions get their own program.
        has_tail = completion >= _LONG_COMPLETION and slots >= self._platform.slots_per_shard // _FEWER_SLOTS
        counts = (slots, slots // _FEWER_SLOTS) if has_tail else (slots,)
        foresight = max(2 * cache.page, cache.burst, completion // 8) if may_evict else completion
        return Sizes(dataclasses.replace(self._decoding, cache=cache), counts, rows, foresight, prefill)

    def _rows(self, slots: int) -> int:
        rollout, rows = self._rollout, self._sequences(self._groups + self._rollout.extra_prompts)
        return rows if rollout.extra_prompts or rollout.has_turns else min(rows, slots + max(self._readers, slots // 4))

    def _for_turns(self, sizes: Sizes, cache: CacheShape, is_short: bool) -> Sizes:
        """One decoding program, as another size may round otherwise. A sliding pool holds a whole result at once."""
        completion, whole = self._rollout.episode_tokens, cache.pages_for(cache.longest) + 1
        reserve = cache.pages_for(completion)
        cache = dataclasses.replace(
            cache,
            groups=math.ceil(sizes.rows / self._readers),
            extension=(self._platform.extension_tokens // _EXTENSION_CHUNK, _EXTENSION_CHUNK),
            pages=max(cache.pages, whole) + reserve,
            sliding_pages=max(cache.sliding_pages, whole) + reserve,
        )
        foresight = min(max(2 * cache.page, completion // 8), completion - 1) if is_short else 0
        return sizes._replace(
            decoding=dataclasses.replace(self._decoding, cache=cache), foresight=foresight, reserve=reserve
        )

    def _cache_shape(self, slots: int, allowed: list[int]) -> CacheShape:
        cache, platform, prompt, pages = self._cache, self._platform, self._prompts.mean, {}
        for pool, count in zip(self._decoding.pools, allowed, strict=True):
            one_sequence = cache.pages_for(cache.longest, pool.window) * (2 if pool.window else 1) + 1
            pages["sliding_pages" if pool.window else "pages"] = max(count, one_sequence)
        most = min(platform.most_chunk_pages, *pages.values())
        own_tokens = slots * (self._rollout.episode_tokens + (prompt if self._readers == 1 else 0))
        own = min(max(round(_CHUNK_SHARE * own_tokens / cache.page), platform.least_chunk_pages), most)
        shared = min(
            math.ceil(slots * prompt / self._readers / cache.page / (2 if platform.name == "cpu" else 4)), most
        )
        chunks = {"own_chunk": own, "bulk_chunk": _BULK * own if _BULK * own <= most else 0, "shared_chunk": shared}
        sizes: dict[str, Any] = chunks | pages
        return dataclasses.replace(cache, readers=self._readers, **sizes)

    def _sequences(self, groups: int) -> int:
        """Those that share pages stay in one shard."""
        return self._readers * math.ceil(
            groups * math.ceil(self._rollout.samples_per_prompt / self._readers) / self.shards
        )

    def _pages(self, sequences: int, prompt: float, completion: float) -> list[int]:
        """In each pool."""
        prompts = math.ceil(sequences / self._readers)
        spans = (
            [(sequences, prompt + completion)] if self._readers == 1 else [(sequences, completion), (prompts, prompt)]
        )
        pools = self._decoding.pools
        return [sum(count * self._cache.pages_for(math.ceil(span), p.window) for count, span in spans) for p in pools]


def _working_bytes(decoding: Decoding, context: Context, slots: int) -> float:
    """A rough count of what a prefill and a decoding step need beside the weights and the cache."""
    network, a = decoding.network, decoding.network.architecture
    tokens, tensor = max(context.microbatch_tokens, decoding.cache.longest), context.mesh.shape["tensor"]
    keys = sum(len(pool.layers) * math.prod(pool.heads) for pool in decoding.pools)
    per_token = 4 * keys + 8 * a.hidden_size + 3 * max(layer.active_mlp_size for layer in a.layers)
    states = 2 * most_sequences(tokens, PREFILL_SPACING) * meshes.bytes_per_device(decoding.abstract_cache().states)
    prefill = (tokens * per_token + 2 * layer_parameters(a) / a.num_layers) * network.compute.dtype.itemsize
    return max(prefill / tensor + states, 4 * 4 * slots * a.vocab_size)


def _most_pages(wishes: list[int], page_bytes: list[int], free: float) -> int:
    """The limit on each pool's pages with which all fit. A pool that wishes for fewer leaves the rest to the other."""
    (wish, size), *others = sorted(zip(wishes, page_bytes, strict=True))
    return int(max([free / sum(page_bytes), *((free - wish * size) / other for _, other in others)]))

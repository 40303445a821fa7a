"""Sizes the sampler from the memory that the models and optimisers leave free."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape, round_up
from jaxrlhf.errors import UserError
from jaxrlhf.models.network import Network
from jaxrlhf.rollout.jax.cache import CacheShape
from jaxrlhf.rollout.jax.decoding import Decoding
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context

_USABLE = 0.8  # Of the free memory. The rest is for compiled code, fragmentation and what is not foreseen here.
_USUAL_LENGTH = 0.5  # The share of `max_new_tokens` that a slot should have pages for.
_CHUNK_SHARE = (
    1 / 64
)  # Of the slots' completions at full length: larger chunks read more in vain, and smaller take longer.
_LONG_COMPLETION, _FEWER_SLOTS = 128, 4


class Sizes(NamedTuple):
    decoding: Decoding
    slots: tuple[int, ...]  # In each shard, for each decoding program, from the most down.
    rows: int  # The sequences of a shard that can hold pages.
    foresight: int  # A sequence is admitted if there are pages for so many more tokens of each.
    prefill: BatchShape


def size_sampler(
    network: Network, rollout: config.Rollout, stop_ids: Sequence[int], context: Context, samples: int, prompts: Lengths
) -> Sizes:
    """Where the config leaves the tensor size open, takes the smallest with which most samples decode at once."""
    engine, devices = rollout.engine, context.mesh.size
    assert isinstance(engine, config.JaxSampler)
    step = context.mesh.shape["tensor"]
    tensors = [size for size in range(step, devices + 1, step) if devices % size == 0]
    if engine.tensor and engine.tensor not in tensors:
        raise UserError(
            f"rollout.engine.tensor is {engine.tensor}. It must divide the {devices} devices and be a multiple "
            f"of mesh.tensor: one of {', '.join(map(str, tensors))}."
        )
    candidates = []
    for tensor in [engine.tensor] if engine.tensor else tensors:
        mesh = meshes.mesh_of(list(context.mesh.devices.flat), (devices // tensor, 1, tensor))
        decoding = Decoding(network, mesh, rollout, tuple(stop_ids), _one_page(rollout, context, prompts))
        candidates.append(_fitted(decoding, engine, context, samples, prompts))
        if math.isinf(candidates[-1][0]):
            break
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _one_page(rollout: config.Rollout, context: Context, prompts: Lengths) -> CacheShape:
    least, most = context.platform.page_tokens
    page = min(max(1 << int(math.log2(rollout.max_new_tokens / 16 + 1)), least), most)
    burst = min(max(page // 4, 16), rollout.max_new_tokens)
    return CacheShape(prompts.longest + rollout.max_new_tokens - 1, page, burst, readers=1, pages=1, sliding_pages=1)


def _fitted(
    decoding: Decoding, engine: config.JaxSampler, context: Context, samples: int, prompts: Lengths
) -> tuple[float, Sizes]:
    """Also gives the slots that memory allows in all shards, which is infinite if it is not what limits them."""
    rollout, cache, shards, platform = decoding.rollout, decoding.cache, decoding.shards, context.platform
    group, completion = rollout.samples_per_prompt, rollout.max_new_tokens
    most = math.ceil(engine.slots / shards) if engine.slots else platform.slots_per_shard
    readers = min(group, most, math.ceil(samples / shards))

    def in_a_shard(groups: int) -> int:
        return readers * math.ceil(groups * math.ceil(group / readers) / shards)

    groups = math.ceil(samples / group)
    wanted = min(in_a_shard(groups), most)
    page_bytes = [meshes.bytes_per_device(pool) for pool in decoding.abstract_pools()]
    free = _USABLE * (context.device_bytes - sum(context.resident_bytes.values()))
    free -= meshes.bytes_per_device(decoding.abstract_weights()) + _working_bytes(decoding, context, wanted)

    def pages_of(rows: int, prompt: float, completion: float) -> list[int]:
        """In each pool."""
        spans = ((rows, prompt + completion),) if readers == 1 else ((rows, completion), (rows / readers, prompt))
        return [
            sum(math.ceil(n) * cache.pages_for(math.ceil(span), p.window) for n, span in spans) for p in decoding.pools
        ]

    usual = pages_of(wanted, prompts.mean, _USUAL_LENGTH * completion)
    affordable = wanted * free / sum(pages * size for pages, size in zip(usual, page_bytes, strict=True))
    slots = wanted if engine.slots else max(min(wanted, int(affordable)), 1)
    held = in_a_shard(groups + rollout.extra_prompts)
    held = held if rollout.extra_prompts else min(held, slots + max(readers, slots // 4))
    full = pages_of(held, prompts.longest - 1, completion)
    limit = _most_pages(full, page_bytes, free)
    if engine.cache_tokens:
        limit = engine.cache_tokens // (shards * cache.page)
    elif platform.name == "cpu":  # It shares its memory with all else, and each page costs time to clear.
        limit = min(limit, max(pages_of(held, prompts.longest, max(completion / 4, 512))))
    shared_chunk = max(min(round(slots * prompts.mean / readers / cache.page / 6), platform.most_chunk_pages), 1)
    own_tokens = slots * (completion + (prompts.mean if readers == 1 else 0))
    own_chunk = max(round(_CHUNK_SHARE * own_tokens / cache.page), platform.least_chunk_pages)
    own_chunk = min(own_chunk, platform.most_chunk_pages, slots * cache.pages_for(cache.longest), max(limit // 2, 1))
    pages = {}
    for pool, wish in zip(decoding.pools, full, strict=True):
        least = cache.pages_for(cache.longest, pool.window) * (2 if pool.window else 1) + 1  # One sequence can finish.
        pages["sliding_pages" if pool.window else "pages"] = max(min(wish, limit), least, own_chunk, shared_chunk)
    cache = dataclasses.replace(cache, readers=readers, own_chunk=own_chunk, shared_chunk=shared_chunk, **pages)

    has_long_tail = platform.name == "cpu" and completion >= _LONG_COMPLETION and slots >= 4 * _FEWER_SLOTS
    prefill = context.batch_shape(max(prompts.longest - 1, 1), prompts, shards * math.ceil(held / readers))
    may_evict = limit < max(full)
    foresight = max(2 * cache.page, completion // 8) if may_evict else completion
    if (may_evict or rollout.extra_prompts) and cache.longest > prefill.sizes[-1]:  # Completions are prefilled too.
        prefill = dataclasses.replace(
            prefill, others=(*prefill.others, round_up(cache.longest, platform.token_multiple))
        )
    counts = (slots, slots // _FEWER_SLOTS) if has_long_tail else (slots,)
    sizes = Sizes(dataclasses.replace(decoding, cache=cache), counts, held, foresight, prefill)
    return math.inf if affordable >= wanted else affordable * shards, sizes


def _working_bytes(decoding: Decoding, context: Context, slots: int) -> float:
    """A rough count of what a prefill and a decoding step need beside the weights and the cache."""
    network, a = decoding.network, decoding.network.architecture
    tokens, tensor = max(context.microbatch_tokens, decoding.cache.longest), context.mesh.shape["tensor"]
    per_token = 4 * a.num_layers * a.num_kv_heads * a.head_dim + 8 * a.hidden_size + 3 * a.mlp_size
    prefill = (tokens * per_token + 2 * network.layer_parameters / a.num_layers) * network.compute.dtype.itemsize
    return max(prefill / tensor, 4 * 4 * slots * a.vocab_size)


def _most_pages(wishes: list[int], page_bytes: list[int], free: float) -> int:
    """The limit on each pool's pages with which all fit. A pool that wishes for fewer leaves the rest to the other."""
    (wish, size), *others = sorted(zip(wishes, page_bytes, strict=True))
    return int(max([free / sum(page_bytes), *((free - wish * size) / other for _, other in others)]))

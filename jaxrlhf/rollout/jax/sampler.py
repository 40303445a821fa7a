"""The JAX sampler's host side: it keeps the slots filled from a queue of requests, and collects their results."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.errors import UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.rollout.engine import Request, Result
from jaxrlhf.rollout.jax.decoding import Arrivals, Cache, Decoding, Slots
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import Program, shardings_of, zeros_program

# The shares of a device's memory that the automatic settings aim at.
_WEIGHTS_SHARE, _CACHE_SHARE = 0.25, 0.2


class SamplerPrograms(NamedTuple):
    lay_out: Program
    empty: Program
    prefill: Program
    admit: Program
    decode: Program
    share: Program

    @classmethod
    def of(cls, decoding: Decoding, shape: BatchShape) -> "SamplerPrograms":
        network, weights, state = decoding.network, decoding.abstract_weights(), decoding.abstract_state()
        batch, prefilled = network.abstract_microbatch(shape), decoding.abstract_prefilled(shape)
        count = meshes.abstract_array(decoding.mesh, (), jnp.int32)
        held, new_state, replicated = (weights, state), shardings_of(state), meshes.sharding(decoding.mesh, (), ())
        arriving = (prefilled, decoding.abstract_arrivals())
        return cls(
            Program("sampler weights", decoding.lay_out, (network.shapes,), shardings_of(weights)),
            zeros_program("sampler cache", state, weights),
            Program("prefill", decoding.prefill, (network.shapes, batch), shardings_of(prefilled), transient=held),
            Program("sampler admission", decoding.admit, (*state, *arriving), new_state, (0, 1), (held, arriving)),
            Program("decode", decoding.decode, (weights, *state, count), new_state, (1, 2), held),
            Program("sampler results", lambda slots: slots, (state[1],), replicated, transient=held),
        )


class Sampler:
    """An `Engine` on the training devices. `samples` is how many requests typically come at once."""

    works_between_polls = False

    def __init__(
        self,
        model: Pretrained,
        rollout: config.Rollout,
        stop_ids: Sequence[int],
        context: Context,
        *,
        samples: int,
        prompts: Lengths,
    ) -> None:
        self._model, self._meter, network = model, context.meter, model.network
        self.decoding = decoding = _size_decoding(network, rollout, stop_ids, context, samples, prompts.longest)
        self._shards = meshes.batch_shards(decoding.mesh)
        distinct = math.ceil(decoding.slots / rollout.samples_per_prompt)
        shape = context.batch_shape(decoding.prompt_cells, batch_tokens=prompts.ample(distinct), typical=prompts.mean)
        self.prefill_shape = shape
        # Each shard of slots packs its own prompts, so that keys and values are computed near where they are kept.
        self._shard_shape = dataclasses.replace(shape, shards=shape.shards // self._shards)
        self.run = SamplerPrograms.of(decoding, shape)
        self.programs = list(self.run)
        self.slot_use = 1.0  # The share of slots that did useful work, from the last time that all were empty.
        self._queue: collections.deque[Request] = collections.deque()
        self._by_slot: dict[int, Request] = {}
        self._state: tuple[Weights, Cache, Slots] | None = None  # Held only while there is work.
        self._tokens = 0

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def submit(self, requests: Sequence[Request], version: int) -> None:
        self._queue += requests

    def poll(self, version: int) -> dict[Request, Result]:
        """Fills the free slots from the queue, and decodes until a refill is worth it or all have ended."""
        decoding, run, weights = self.decoding, self.run, self._model.weights
        laid_out, cache, slots = self._state or (run.lay_out(weights), *run.empty())
        free = [slot for slot in range(decoding.slots) if slot not in self._by_slot]
        arriving = {slot: self._queue.popleft() for slot in free[: len(self._queue)]}
        self._by_slot |= arriving
        for batch, arrivals in self._pack_arrivals(arriving):
            cache, slots = run.admit(cache, slots, run.prefill(weights, batch), arrivals)
        # A refill has a fixed cost, so wait until it can serve an eighth of the slots.
        wanted = min(len(self._queue), math.ceil(decoding.slots / 8))
        cache, slots = run.decode(laid_out, cache, slots, decoding.slots - wanted if wanted else 0)
        results = self._take_ended(jax.device_get(run.share(slots)), version)
        self._state = laid_out, cache, slots
        if not (self._queue or self._by_slot):
            self.slot_use = self._tokens / max(1, int(cache.clock) * decoding.slots)
            self._state, self._tokens = None, 0
        return results

    def take_metrics(self) -> dict[str, float]:
        return {"sampler/slot_use": self.slot_use}

    def _take_ended(self, slots: Slots, version: int) -> dict[Request, Result]:
        results = {}
        for slot in [slot for slot in self._by_slot if not slots.active[slot]]:
            ids, logprobs = (array[slot, : slots.length[slot]].tolist() for array in (slots.ids, slots.logprobs))
            has_stopped = ids[-1] in self.decoding.stop_ids
            results[self._by_slot.pop(slot)] = Result(ids, logprobs, "stop" if has_stopped else "length", version)
        spans = [(len(asked.prompt) - 1, len(asked.prompt) - 1 + len(result.ids)) for asked, result in results.items()]
        tokens = sum(len(result.ids) for result in results.values())
        self._meter.flops += self.decoding.network.forward_flops(np.array(spans), tokens)
        self._tokens += tokens
        return results

    def _pack_arrivals(self, arriving: dict[int, Request]) -> list[tuple[Microbatch, Arrivals]]:
        """Microbatches for the prompts that arrive in these slots. Slots with the same prompt share its tokens."""
        decoding, shape = self.decoding, self._shard_shape
        parts: list[list[Microbatch]] = []
        arrivals: list[Arrivals] = []
        for shard in range(self._shards):
            slots_of: dict[tuple[int, ...], list[int]] = {}
            for slot, request in arriving.items():
                if slot * self._shards // decoding.slots == shard:
                    slots_of.setdefault(tuple(request.prompt), []).append(slot)
            # The last token goes through the first decoding step. A sequence needs at least one, even so.
            heads = [np.array(prompt[:-1] or prompt) for prompt in slots_of]
            packed = pack(
                [TokenSequence(ids, np.arange(len(ids)), ids) for ids in heads], consecutive(len(heads)), shape
            )
            self._meter.flops += decoding.network.forward_flops(packed.spans, 0)
            for number, microbatch in enumerate(packed.microbatches):
                if number == len(parts):
                    parts.append([shape.empty()] * self._shards)
                    arrivals.append(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), decoding.abstract_arrivals()))
                parts[number][shard], new = microbatch.batch, arrivals[number]
                sources = np.full((len(heads), decoding.prompt_cells), -1)
                microbatch.put(
                    microbatch.batch.target_indices + shape.tokens * np.arange(shape.shards)[:, None], sources
                )
                for (prompt, slots), source in zip(slots_of.items(), sources, strict=True):
                    if source[0] >= 0:
                        new.arrives[slots], new.sources[slots] = True, source
                        new.token[slots], new.position[slots] = prompt[-1], len(prompt) - 1
                        new.seed[slots] = [divmod(arriving[slot].seed, 1 << 32) for slot in slots]
                        new.sharpness[slots] = [decoding.sharpness(arriving[slot].temperature) for slot in slots]
        batches = [jax.tree.map(lambda *arrays: np.concatenate(arrays), *part) for part in parts]
        return list(zip(batches, arrivals, strict=True))


def _size_decoding(
    network: Network, rollout: config.Rollout, stop_ids: Sequence[int], context: Context, samples: int, longest: int
) -> Decoding:
    """Picks the tensor size and the number of slots, where the config leaves them open."""
    engine, devices = rollout.engine, list(context.mesh.devices.flat)
    assert isinstance(engine, config.JaxSampler)
    step = context.mesh.shape["tensor"]
    sizes = [size for size in range(step, len(devices) + 1, step) if len(devices) % size == 0]
    if engine.tensor and engine.tensor not in sizes:
        raise UserError(
            f"rollout.engine.tensor is {engine.tensor}. It must divide the {len(devices)} devices and be a multiple "
            f"of mesh.tensor: one of {', '.join(map(str, sizes))}."
        )
    for tensor in [engine.tensor] if engine.tensor else sizes:
        shards = len(devices) // tensor
        mesh = meshes.mesh_of(devices, (shards, 1, tensor))
        one_each = Decoding(network, mesh, rollout, tuple(stop_ids), shards, max(longest - 1, 1))
        if meshes.bytes_per_device(one_each.abstract_weights()) <= _WEIGHTS_SHARE * context.device_bytes:
            break
    affordable = int(_CACHE_SHARE * context.device_bytes / meshes.bytes_per_device(one_each.abstract_state()))
    slots = min(samples, engine.slots or shards * max(1, min(affordable, context.platform.slots_per_shard)))
    return dataclasses.replace(one_each, slots=shards * math.ceil(slots / shards))

"""The JAX sampler's host side: it keeps the slots filled from a queue of prompts, and collects finished replies."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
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
from jaxrlhf.rollout.engine import Order, Reply, Waves
from jaxrlhf.rollout.jax.decoding import Arrivals, Decoding
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import Program, shardings_of, zeros_program

# The shares of a device's memory that the automatic settings aim at.
_WEIGHTS_SHARE, _CACHE_SHARE = 0.25, 0.2
_FREE = -1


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
        flag, count = (meshes.abstract_array(decoding.mesh, (), dtype) for dtype in (bool, jnp.int32))
        held, new_state, replicated = (weights, state), shardings_of(state), meshes.sharding(decoding.mesh, (), ())
        arriving = (prefilled, decoding.abstract_arrivals())
        return cls(
            Program("sampler weights", decoding.lay_out, (network.shapes,), shardings_of(weights)),
            zeros_program("sampler cache", state, weights),
            Program("prefill", decoding.prefill, (network.shapes, batch), shardings_of(prefilled), transient=held),
            Program("sampler admission", decoding.admit, (*state, *arriving), new_state, (0, 1), (held, arriving)),
            Program("decode", decoding.decode, (weights, *state, count, flag), new_state, (1, 2), held),
            Program("sampler results", lambda slots: slots, (state[1],), replicated, transient=held),
        )


class Sampler:
    """`samples` is how many replies a typical call asks for."""

    def __init__(
        self,
        network: Network,
        rollout: config.Rollout,
        stop_ids: Sequence[int],
        context: Context,
        *,
        samples: int,
        prompts: Lengths,
    ) -> None:
        self._meter = context.meter
        self.decoding = decoding = _size_decoding(network, rollout, stop_ids, context, samples, prompts.longest)
        self._shards = meshes.batch_shards(decoding.mesh)
        distinct = math.ceil(decoding.slots / rollout.samples_per_prompt)
        shape = context.batch_shape(decoding.prompt_cells, batch_tokens=prompts.ample(distinct), typical=prompts.mean)
        self.prefill_shape = shape
        # Each shard of slots packs its own prompts, so that keys and values are computed near where they are kept.
        self._shard_shape = dataclasses.replace(shape, shards=shape.shards // self._shards)
        self.slot_use = 1.0  # The share of slots that did useful work in the last call.
        self.programs = SamplerPrograms.of(decoding, shape)

    def generate(
        self, weights: Weights, prompts: Sequence[Sequence[int]], seeds: np.ndarray, *, greedy: bool = False
    ) -> list[Reply]:
        """A reply to each prompt. It depends on the weights, the prompt and its seed, and not on the other prompts."""
        decoding, run = self.decoding, self.programs
        laid_out, (cache, slots) = run.lay_out(weights), run.empty()
        owners = np.full(decoding.slots, _FREE)
        replies: dict[int, Reply] = {}
        started = 0
        while len(replies) < len(prompts):
            free = np.flatnonzero(owners == _FREE)[: len(prompts) - started]
            owners[free] = np.arange(started, started := started + len(free))
            arriving = {int(slot): (tuple(prompts[owners[slot]]), seeds[owners[slot]]) for slot in free}
            for batch, arrivals in self._pack_arrivals(arriving):
                cache, slots = run.admit(cache, slots, run.prefill(weights, batch), arrivals)
            # A refill has a fixed cost, so wait until it can serve an eighth of the slots.
            wanted = min(len(prompts) - started, math.ceil(decoding.slots / 8))
            cache, slots = run.decode(laid_out, cache, slots, decoding.slots - wanted if wanted else 0, greedy)
            found = jax.device_get(run.share(slots))
            for slot in np.flatnonzero((owners != _FREE) & ~found.active):
                ids, logprobs = (array[slot, : found.length[slot]].tolist() for array in (found.ids, found.logprobs))
                replies[owners[slot]] = Reply(ids, logprobs, finished=ids[-1] in decoding.stop_ids)
                owners[slot] = _FREE
        tokens = sum(len(reply.ids) for reply in replies.values())
        self.slot_use = tokens / max(1, int(cache.clock) * decoding.slots)
        self._meter.flops += decoding.network.forward_flops(tokens, tokens)
        return [replies[index] for index in range(len(prompts))]

    def _pack_arrivals(self, arriving: dict[int, tuple[tuple[int, ...], int]]) -> list[tuple[Microbatch, Arrivals]]:
        """Microbatches for the prompts that arrive in these slots. Slots with the same prompt share its tokens."""
        decoding, shape = self.decoding, self._shard_shape
        parts: list[list[Microbatch]] = []
        arrivals: list[Arrivals] = []
        for shard in range(self._shards):
            slots_of: dict[tuple[int, ...], list[int]] = {}
            for slot, (prompt, _) in arriving.items():
                if slot * self._shards // decoding.slots == shard:
                    slots_of.setdefault(prompt, []).append(slot)
            # The last token goes through the first decoding step. A sequence needs at least one, even so.
            heads = [np.array(prompt[:-1] or prompt) for prompt in slots_of]
            packed = pack(
                [TokenSequence(ids, np.arange(len(ids)), ids) for ids in heads], consecutive(len(heads)), shape
            )
            self._meter.flops += decoding.network.forward_flops(packed.token_count, 0)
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
                        new.seed[slots] = [divmod(int(arriving[slot][1]), 1 << 32) for slot in slots]
        batches = [jax.tree.map(lambda *arrays: np.concatenate(arrays), *part) for part in parts]
        return list(zip(batches, arrivals, strict=True))


class JaxEngine:
    """The sampler as an `Engine`. It has the training devices to itself, so all replies come at once."""

    def __init__(self, actor: Pretrained, sampler: Sampler) -> None:
        self._actor, self.sampler, self.programs = actor, sampler, list(sampler.programs)

    def take_metrics(self) -> dict[str, float]:
        return {"sampler/slot_use": self.sampler.slot_use}

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def start(self, order: Order, version: int) -> Callable[[int], Waves]:
        def waves(version: int) -> Waves:
            replies = self.sampler.generate(self._actor.weights, order.prompts, order.seeds, greedy=order.greedy)
            yield {index: dataclasses.replace(reply, version=version) for index, reply in enumerate(replies)}

        return waves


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

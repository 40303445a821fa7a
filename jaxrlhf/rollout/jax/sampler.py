"""The JAX sampler's host side: it takes requests from a queue into the shards, and decodes them burst by burst."""

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.rollout.engine import Request, Result
from jaxrlhf.rollout.jax.cache import Cache
from jaxrlhf.rollout.jax.prefill import plan_prefills
from jaxrlhf.rollout.jax.scheduler import Job, Scheduler
from jaxrlhf.rollout.jax.sizing import Sizes, size_sampler
from jaxrlhf.rollout.jax.usage import Usage
from jaxrlhf.rollout.stop_strings import StopStrings
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import Program, shardings_of, zeros_program


class SamplerPrograms(NamedTuple):
    lay_out: Program
    empty: Program
    prefill: dict[int, Program]  # By the microbatch's size, as is the next.
    store: dict[int, Program]
    decode: dict[int, Program]  # By the slots in a shard.
    extend: list[Program]  # One, where episodes have several turns.

    @classmethod
    def of(cls, sizes: Sizes) -> "SamplerPrograms":
        decoding, network, shape = sizes.decoding, sizes.decoding.network, sizes.prefill
        held = weights, cache = decoding.abstract_weights(), decoding.abstract_cache()
        count, new_cache = meshes.abstract_array(decoding.mesh, (), jnp.int32), shardings_of(cache)
        lay_out = Program("sampler weights", decoding.lay_out, (network.shapes,), shardings_of(weights))
        programs = cls(lay_out, zeros_program("sampler cache", cache, weights), {}, {}, {}, [])
        for size in shape.sizes:
            batch, label = network.abstract_microbatch(shape, size), "" if size == shape.tokens else f"{size}-token "
            keys = decoding.abstract_prefilled(batch)
            inputs = (network.shapes, batch)
            programs.prefill[size] = Program(f"{label}prefill", decoding.prefill, inputs, shardings_of(keys), (), held)
            stored = (cache, keys, decoding.abstract_admission())
            programs.store[size] = Program(
                f"{label}sampler admission", decoding.store, stored, new_cache, (0,), (held, keys)
            )
        for slots in sizes.slots:
            name = "decode" if slots == sizes.slots[0] else f"{slots}-slot decode"
            given = (*held, decoding.abstract_tables(slots), decoding.abstract_slots(slots), count)
            programs.decode[slots] = Program(name, decoding.decode, given, (new_cache, count.sharding), (1,), held)
        if decoding.rollout.has_turns:
            appended = (*held, *decoding.abstract_extension())
            programs.extend.append(Program("sampler extension", decoding.extend, appended, new_cache, (1,), held))
        return programs

    @property
    def all(self) -> list[Program]:
        sized = (self.decode, self.prefill, self.store)
        return [self.lay_out, self.empty, *(program for each in sized for program in each.values()), *self.extend]


class Sampler:
    """An `Engine` on the training devices. `samples` is how many requests typically come at once.

    Make it after every model and optimiser, as it takes the memory that they leave.
    """

    works_between_polls = False
    _scheduler = Scheduler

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
        self._model, self._meter = model, context.meter
        self._stop_strings = StopStrings(rollout.stop, model.folder.tokenizer)
        self.sizes = size_sampler(model.network, rollout, stop_ids, context, samples, prompts)
        self.decoding, self.run = self.sizes.decoding, SamplerPrograms.of(self.sizes)
        self.programs, self.usage = self.run.all, Usage()
        self._queue: collections.deque[Job] = collections.deque()
        self._ended: list[Job] = []
        # Held only while there is work.
        self._shards: list[Any] = []
        self._weights: Weights = {}
        self._cache: Cache | None = None

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def submit(self, requests: Sequence[Request], version: int) -> None:
        self._queue += map(self._job, requests)

    def release(self, episodes: Collection[int]) -> None:
        """A request's pages have gone with its end."""

    def cut(self, tokens: int) -> None:
        """Ends each request once it has gained so many tokens. Its result may have more already."""
        for job in itertools.chain(self._queue, *(shard.jobs.values() for shard in self._shards)):
            job.limit = min(job.limit, tokens)
        self._ended += [job for shard in self._shards for job in shard.shorten()]
        self._ended += [job for job in self._queue if len(job.ids) >= job.limit]
        self._queue = collections.deque(job for job in self._queue if len(job.ids) < job.limit)

    def poll(self, version: int) -> dict[Request, Result]:
        if not self._shards:
            self._shards = [self._scheduler(self.sizes, self._stop_strings) for _ in range(self.decoding.shards)]
            self._weights, self._cache = self.run.lay_out(self._model.weights), self.run.empty()
        self._work()
        self._let_go_if_idle()
        ended, self._ended = self._ended, []
        spans = np.array([(job.position - len(job.ids), job.position) for job in ended]).reshape(-1, 2)
        self._meter.flops += self.decoding.network.forward_flops(spans, sum(len(job.ids) for job in ended))
        return {job.request: self._result(job, version) for job in ended}

    def take_metrics(self) -> dict[str, float]:
        usage, self.usage = self.usage, Usage()
        return usage.metrics

    def _job(self, request: Request) -> Job:
        return Job(request, (request.limit or self.decoding.rollout.max_new_tokens) - len(request.sampled))

    def _work(self) -> None:
        while not self._ended and self._has_work():
            if self._queue and any(len(shard.jobs) < self.sizes.slots[0] for shard in self._shards):
                self._admit()
            self._decode()

    def _let_go_if_idle(self) -> None:
        if not self._has_work():
            self._shards, self._weights, self._cache = [], {}, None

    def _has_work(self) -> bool:
        return bool(self._queue) or any(shard.jobs for shard in self._shards)

    def _admit(self) -> None:
        """Gives each group to the emptiest shard that has room for it, and computes the keys and values so far."""
        while self._queue:
            prompt = self._queue[0].request.prompt
            next_ones = itertools.islice(self._queue, self.decoding.cache.readers)
            group = list(itertools.takewhile(lambda job: job.request.prompt == prompt, next_ones))  # noqa: B023
            shards = sorted(self._shards, key=lambda shard: len(shard.jobs))
            if not any(shard.admit(group) for shard in shards):
                if shards[0].jobs:
                    break
                while not shards[0].admit(group):  # Even an empty pool is too small for all of them.
                    group.pop()
            for _ in group:
                self._queue.popleft()
        arrivals = [shard.take_arrivals() for shard in self._shards]
        prefills, spans = plan_prefills(arrivals, self.sizes.prefill, self.decoding.cache.page)
        self._meter.flops += self.decoding.network.forward_flops(spans, 0)
        for batch, stores in prefills:
            prefilled = self.run.prefill[batch.size](self._model.weights, batch)
            for admission in stores:
                self._cache = self.run.store[batch.size](self._cache, prefilled, admission)
            del prefilled
            jax.block_until_ready(self._cache)  # Or several microbatches' keys would exist at once.

    def _decode(self) -> None:
        for shard in self._shards:
            evicted = shard.choose(self.sizes.slots[0])
            self._queue.extendleft(evicted)
            self.usage.evictions += len(evicted)
        running = [len(shard.running) for shard in self._shards]
        if not any(running):  # All wait for their tools.
            return
        count = min(slots for slots in self.sizes.slots if slots >= max(running))
        tables, slots = stacked([shard.describe(count) for shard in self._shards])
        # A refill has a fixed cost, so wait until it can serve an eighth of the slots.
        waiting = len(self._queue) + sum(len(shard.jobs) for shard in self._shards) - sum(running)
        leave_active = max(sum(running) - math.ceil(slots.room.size / 8), 0) if waiting else 0
        self._cache, burst = self.run.decode[count](self._weights, self._cache, tables, slots, leave_active)
        burst = jax.device_get(burst)
        self.usage.add(self.decoding, tables, slots, burst.lengths)
        for number, shard in enumerate(self._shards):
            self._ended += shard.advance(jax.tree.map(operator.itemgetter(number), burst))

    def _result(self, job: Job, version: int) -> Result:
        routing = np.concatenate(job.routing) if job.routing else None
        if job.has_stop_string or job.ids[-1] in self.decoding.stop_ids:
            return Result(job.ids, job.logprobs, "stop", version, routing)
        is_at_limit = len(job.ids) == self._job(job.request).limit
        return Result(job.ids, job.logprobs, "length" if is_at_limit else None, version, routing)


def stacked(by_shard: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *by_shard)

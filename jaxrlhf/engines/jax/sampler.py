"""The JAX sampler's host side: it hands requests to the shards, prefills what they admit, and has them decode."""

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.jax.cache import Cache
from jaxrlhf.engines.jax.inputs import decode_inputs, prefill_inputs, stacked
from jaxrlhf.engines.jax.jobs import Job
from jaxrlhf.engines.jax.scheduler import Scheduler
from jaxrlhf.engines.jax.sizing import Sizes, size_sampler
from jaxrlhf.engines.jax.usage import Usage
from jaxrlhf.engines.stop_strings import StopStrings
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.kernels.graphs import graphs_work
from jaxrlhf.log import logger
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.runtime.programs import Program, shardings_of, zeros_program


class SamplerPrograms(NamedTuple):
    lay_out: Program
    empty: Program  # Apart from that, whose temporaries would not fit beside the cache.
    prefill: Program
    decode: dict[int, Program]  # By the slots in a shard.

    @classmethod
    def of(cls, sizes: Sizes) -> "SamplerPrograms":
        decoding, engine = sizes.decoding, sizes.decoding.rollout.engine
        assert isinstance(engine, config.JaxSampler)
        held = decoding.abstract_weights(), decoding.abstract_cache()
        count, new_cache = meshes.abstract_array(decoding.mesh, (), jnp.int32), shardings_of(held[1])
        lay_out = Program("sampler weights", decoding.lay_out, (decoding.network.shapes,), shardings_of(held[0]))
        empty = zeros_program("sampler cache", held[1], held[0])
        chunks = (
            decoding.abstract_rows(sizes.chunks, sizes.chunks, 1),
            decoding.abstract_tokens(sizes.chunks, sizes.chunk),
        )
        programs = cls(
            lay_out, empty, Program("prefill", decoding.prefill, (*held, *chunks), new_cache, (1,), held), {}
        )
        for slots in sizes.slots:
            name = "decode" if slots == sizes.slots[0] else f"{slots}-slot decode"
            rows = decoding.abstract_rows(slots, sizes.groups(slots), decoding.cache.readers)
            given = (*held, rows, decoding.abstract_slots(slots), count)
            programs.decode[slots] = Program(name, decoding.decode, given, (new_cache, count.sharding), (1,), held)
            programs.decode[slots].is_one_graph = engine.cuda_graph
        return programs

    @property
    def all(self) -> list[Program]:
        return [self.lay_out, self.empty, self.prefill, *self.decode.values()]


class Sampler:
    """An `Engine` on the training devices. `samples` is how many requests typically come at once.

    Make it after every model and optimiser, as it takes the memory that they leave.
    """

    works_between_polls = False

    @allocating_for("generation")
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
        self._model, self._context = model, context
        self._stop_strings = StopStrings(rollout.stop, model.folder.tokenizer)
        self.sizes = size_sampler(model.network, rollout, stop_ids, context, samples, prompts)
        self.decoding, self.run = self.sizes.decoding, SamplerPrograms.of(self.sizes)
        self.programs, self.usage = self.run.all, Usage()
        self._queue: collections.deque[Job] = collections.deque()
        self._ended: list[Job] = []
        # Held from the first poll until the release.
        self._shards: list[Scheduler] = []
        self._homes: dict[int | None, Scheduler] = {}  # By episode: the shard that has its earlier turns.
        self._weights: dict[str, Any] = {}
        self._cache: Cache | None = None
        self._version = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        logger.info(f"The sampler has {self.sizes.slots[0]} slots in each shard, and {self.decoding.kernel} attention.")
        graphs = [program for program in self.run.decode.values() if program.is_one_graph]
        if graphs and not graphs_work(self.decoding.mesh, self.decoding.kernel, self._context):
            for program in graphs:
                program.is_one_graph = False
        yield

    def submit(self, requests: Sequence[Request], version: int) -> None:
        for request in requests:
            job = Job(request, self._limit(request), request.shared if self.decoding.cache.readers > 1 else 0)
            home = self._homes.get(request.episode)
            (home.waiting if home else self._queue).append(job)

    def release(self) -> None:
        if not self._has_work():
            self._shards, self._homes, self._weights, self._cache = [], {}, {}, None

    def cut(self, tokens: int) -> None:
        """Ends each request once it has gained so many tokens. Its result may have more already."""
        queues = [self._queue, *(shard.waiting for shard in self._shards)]
        for job in itertools.chain(*queues, *(shard.admitted for shard in self._shards)):
            job.limit = min(job.limit, tokens)
        for shard in self._shards:
            self._ended += shard.take_ended()
        for queue in queues:
            for job in [job for job in queue if not job.room]:
                queue.remove(job)
                self._ended.append(job)

    @allocating_for("generation")
    def poll(self, version: int) -> dict[Request, Result]:
        if not self._shards:
            self._shards = [Scheduler(self.sizes, self._stop_strings) for _ in range(self.decoding.shards)]
            self._weights, self._cache = self.run.lay_out(self._model.weights), self.run.empty()
            self._version = version
        assert version == self._version, "The cache holds keys of other weights."
        while self._has_work() and not self._ended:
            self._admit()
            self._decode()
            if self.decoding.rollout.has_turns:  # Other episodes' tools may have answered.
                break
        ended, self._ended = self._ended, []
        spans = np.array([(job.position - len(job.ids), job.position) for job in ended]).reshape(-1, 2)
        self._context.meter.flops += self.decoding.network.forward_flops(spans, sum(len(job.ids) for job in ended))
        return {job.request: self._result(job, version) for job in ended}

    def take_metrics(self) -> dict[str, float]:
        usage, self.usage = self.usage, Usage()
        return usage.metrics(self.decoding.rollout.has_turns)

    def _limit(self, request: Request) -> int:
        return (request.limit or self.decoding.rollout.max_new_tokens) - len(request.sampled)

    def _has_work(self) -> bool:
        return bool(self._queue) or any(shard.load for shard in self._shards)

    def _admit(self) -> None:
        """Gives each group to the emptiest shard that has room, and computes the keys and values so far."""
        while any(len(shard.admitted) < self.sizes.slots[0] for shard in self._shards):
            for shard in self._shards:
                shard.admit()
            while self._queue:
                group = self._next_group()
                takers = [s for s in self._shards if not s.waiting and s.load + len(group) <= self.sizes.capacity]
                if not takers:
                    break
                shard = min(takers, key=lambda shard: shard.load)
                shard.waiting += (self._queue.popleft() for _ in group)
                self._homes |= {job.request.episode: shard for job in group if job.request.episode is not None}
                shard.admit()
            if not self._prefill():  # Otherwise a sliding pool may have got pages back.
                return

    def _next_group(self) -> list[Job]:
        first, *others = itertools.islice(self._queue, self.decoding.cache.readers)

        def shares(job: Job) -> bool:
            return job.shared == first.shared and job.request.prompt[: job.shared] == first.request.prompt[: job.shared]

        return [first, *itertools.takewhile(shares, others)] if first.shared else [first]

    def _prefill(self) -> bool:
        """Whether there was anything to do."""
        by_shard, count = [shard.take_chunks() for shard in self._shards], self.sizes.chunks
        for start in range(0, max(map(len, by_shard)), count):
            inputs = stacked([prefill_inputs(self.sizes, chunks[start : start + count]) for chunks in by_shard])
            self._cache = self.run.prefill(self._weights, self._cache, *inputs)
        spans = [(chunk.start, chunk.start + len(chunk.ids)) for chunks in by_shard for chunk in chunks]
        self.usage.prefilled_tokens += sum(end - start for start, end in spans)
        self._context.meter.flops += self.decoding.network.forward_flops(np.array(spans), 0) if spans else 0
        return bool(spans)

    def _decode(self) -> None:
        shards, sizes = self._shards, self.sizes
        groups = [shard.schedule() for shard in shards]
        running = [len(shard.running) for shard in shards]
        count = min(n for n in sizes.slots if n >= max(running) and sizes.groups(n) >= max(map(len, groups)))
        rows, slots = stacked(
            [decode_inputs(sizes, s.running, own, count) for s, own in zip(shards, groups, strict=True)]
        )
        # A refill has a fixed cost, so wait until it can serve an eighth of the slots.
        is_waited_for = bool(self._queue) or sum(shard.load for shard in shards) > sum(running)
        leave_active = max(sum(running) - math.ceil(slots.room.size / 8), 0) if is_waited_for else 0
        self._cache, sampled = self.run.decode[count](self._weights, self._cache, rows, slots, leave_active)
        sampled = jax.device_get(sampled)
        self.usage.add(self.decoding, rows, slots, sampled.lengths)
        for number, shard in enumerate(shards):
            self._ended += shard.advance(jax.tree.map(operator.itemgetter(number), sampled))
            self.usage.evictions += shard.evictions
            shard.evictions = 0

    def _result(self, job: Job, version: int) -> Result:
        routing = np.concatenate(job.routing) if job.routing else None
        if job.has_stopped:
            return Result(job.ids, job.logprobs, "stop", version, routing)
        is_at_limit = len(job.ids) == self._limit(job.request)
        return Result(job.ids, job.logprobs, "length" if is_at_limit else None, version, routing)

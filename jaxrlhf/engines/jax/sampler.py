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
from jaxrlhf.data.episode import StopReason
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.jax.cache import Cache
from jaxrlhf.engines.jax.inputs import decode_inputs, prefill_inputs, stacked
from jaxrlhf.engines.jax.jobs import Job
from jaxrlhf.engines.jax.scheduler import Scheduler
from jaxrlhf.engines.jax.sizing import Sizes, size_sampler
from jaxrlhf.engines.jax.usage import Usage
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.kernels.graphs import graphs_work
from jaxrlhf.log import logger
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.runtime.programs import Program, shardings_of, zeros_program


class SamplerPrograms(NamedTuple):
    lay_out: Program
    empty: Program  # Makes the cache. It is not part of `lay_out`, whose temporaries would not fit beside the cache.
    prefill: Program
    decode: dict[int, Program]  # By the slots in a shard.

    @classmethod
    def of(cls, sizes: Sizes) -> "SamplerPrograms":
        decoding = sizes.decoding
        engine = decoding.rollout.engine
        assert isinstance(engine, config.JaxSampler)
        weights = decoding.abstract_weights()
        cache = decoding.abstract_cache()
        held = (weights, cache)
        new_cache = shardings_of(cache)
        donated = (1,)  # The cache.
        lay_out = Program("sampler weights", decoding.lay_out, (decoding.network.shapes,), shardings_of(weights))
        empty = zeros_program("sampler cache", cache, weights)

        rows = decoding.abstract_rows(sizes.chunks, sizes.chunks, 1)
        tokens = decoding.abstract_tokens(sizes.chunks, sizes.chunk)
        prefill = Program("prefill", decoding.prefill, (weights, cache, rows, tokens), new_cache, donated, held)

        scalar = meshes.abstract_array(decoding.mesh, (), jnp.int32)
        decode: dict[int, Program] = {}
        for slots in sizes.slots:
            name = "decode" if slots == sizes.slots[0] else f"{slots}-slot decode"
            rows = decoding.abstract_rows(slots, sizes.groups(slots), decoding.cache_shape.readers)
            arguments = (weights, cache, rows, decoding.abstract_slots(slots), scalar)
            decode[slots] = Program(name, decoding.decode, arguments, (new_cache, scalar.sharding), donated, held)
            decode[slots].is_one_graph = engine.cuda_graph
        return cls(lay_out, empty, prefill, decode)

    @property
    def all(self) -> list[Program]:
        return [self.lay_out, self.empty, self.prefill, *self.decode.values()]


class Sampler:
    """Takes requests with `submit`, and decodes them in `poll`. `samples` is how many typically come at once.

    With `extra_prompts` and single turns, results come in the order of their lengths, as if all requests gained one
    token at a time, and an interruption drops what is past the last result. So slots and pages do not decide which
    episodes a step gets.
    """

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
        self._model = model
        self._context = context
        self.version = 0  # Of the model's weights.
        self.sizes = size_sampler(model.network, rollout, stop_ids, context, samples, prompts)
        self.decoding = self.sizes.decoding
        self.run = SamplerPrograms.of(self.sizes)
        self.programs = self.run.all
        self.usage = Usage()
        self._queue: collections.deque[Job] = collections.deque()  # The jobs that no shard has yet.
        self._ended: list[Job] = []  # Those whose results have not been given yet.
        # Held from the first poll until the next interruption.
        self._shards: list[Scheduler] = []
        self._homes: dict[int | None, Scheduler] = {}  # By episode: the shard that has its earlier turns.
        self._has_turns = False  # Whether any request has had them.
        self._weights: dict[str, Any] = {}
        self._cache: Cache | None = None
        self._delivered_length = 0  # In lockstep: the length of the last result.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        slots = self.sizes.slots[0]
        logger.info(f"Each shard samples up to {slots} completion(s) at once, with {self.decoding.kernel} attention.")
        graphs = [program for program in self.run.decode.values() if program.is_one_graph]
        if graphs and not graphs_work(self.decoding.mesh, self.decoding.kernel, self._context):
            for program in graphs:
                program.is_one_graph = False
        yield

    def submit(self, requests: Sequence[Request]) -> None:
        """Requests with the same prompt should be adjacent."""
        for request in requests:
            job = Job(request, request.shared if self.decoding.cache_shape.readers > 1 else 0)
            self._has_turns |= request.has_turns
            home = self._homes.get(request.episode)
            if home:
                home.waiting.append(job)
            else:
                self._queue.append(job)

    @allocating_for("generation")
    def poll(self) -> dict[Request, Result]:
        """Decodes until some requests have ended, or for one call if tools may answer meanwhile."""
        if self._queue and not self._shards:
            self._shards = [Scheduler(self.sizes, self._model.folder.tokenizer) for _ in range(self.decoding.shards)]
            self._weights = self.run.lay_out(self._model.weights)
            self._cache = self.run.empty()
        ended = self._take_ended()
        while not ended and any(self._unfinished()):
            self._admit()
            self._decode()
            ended = self._take_ended()
            if self._has_turns:
                break
        return self._results(ended)

    def sampled_so_far(self, request: Request) -> list[int]:
        """The tokens of a request that has not ended."""
        return next(list(job.ids) for job in self._unfinished() if job.request is request)

    def interrupt(self) -> dict[Request, Result]:
        """Gives what all requests have so far, and frees the cache and the weights' copy."""
        results = self._results([*self._ended, *self._unfinished()])
        self._queue.clear()
        self._ended = []
        self._shards = []
        self._homes = {}
        self._has_turns = False
        self._delivered_length = 0
        self._weights = {}
        self._cache = None
        return results

    def take_metrics(self) -> dict[str, float]:
        usage = self.usage
        self.usage = Usage()
        return usage.metrics(self.decoding.rollout.has_turns)

    def _unfinished(self) -> Iterator[Job]:
        yield from self._queue
        for shard in self._shards:
            yield from shard.waiting
            yield from shard.admitted

    def _take_ended(self) -> list[Job]:
        """The jobs whose results can be given now. In lockstep, those are the shortest of all."""
        ended = self._ended
        later: list[Job] = []
        if self.decoding.in_lockstep and ended:
            shortest = min(len(job.ids) for job in ended)
            if any(len(job.ids) < shortest for job in self._unfinished()):  # It may yet end sooner.
                return []
            self._delivered_length = shortest
            later = [job for job in ended if len(job.ids) > shortest]
            ended = [job for job in ended if len(job.ids) == shortest]
        self._ended = later
        return ended

    def _admit(self) -> None:
        """Gives each group to the emptiest shard that has room, and computes the keys and values so far."""
        while any(len(shard.admitted) < self.sizes.slots[0] for shard in self._shards):
            for shard in self._shards:
                shard.admit()
            while self._queue:
                group = self._next_group()
                with_room = [s for s in self._shards if not s.waiting and s.load + len(group) <= self.sizes.capacity]
                if not with_room:
                    break
                shard = min(with_room, key=lambda shard: shard.load)
                for job in group:
                    shard.waiting.append(self._queue.popleft())
                    if job.request.has_turns and job.request.episode is not None:
                        self._homes[job.request.episode] = shard
                shard.admit()
            if not self._prefill():  # A prefill may give pages back to a sliding pool, so more jobs may fit after it.
                return

    def _next_group(self) -> list[Job]:
        """The queue's first job, and the jobs right after it that have the same shared tokens."""
        first, *others = itertools.islice(self._queue, self.decoding.cache_shape.readers)

        def shares(job: Job) -> bool:
            return job.shared == first.shared and job.request.prompt[: job.shared] == first.request.prompt[: job.shared]

        return [first, *itertools.takewhile(shares, others)] if first.shared else [first]

    def _prefill(self) -> bool:
        """Fills the pages of the newly admitted jobs. Gives whether there were any to fill."""
        by_shard = [shard.take_chunks() for shard in self._shards]
        count = self.sizes.chunks
        for start in range(0, max(map(len, by_shard)), count):
            inputs = stacked([prefill_inputs(self.sizes, chunks[start : start + count]) for chunks in by_shard])
            self._cache = self.run.prefill(self._weights, self._cache, *inputs)
        spans = [(chunk.start, chunk.start + len(chunk.ids)) for chunks in by_shard for chunk in chunks]
        self.usage.prefilled_tokens += sum(end - start for start, end in spans)
        if spans:
            self._context.meter.flops += self.decoding.network.forward_flops(np.array(spans), 0)
        return bool(spans)

    def _decode(self) -> None:
        """One call on the devices: fills the slots, decodes several steps, and hands the tokens to the schedulers."""
        shards = self._shards
        sizes = self.sizes
        groups = [shard.schedule() for shard in shards]
        running = [len(shard.running) for shard in shards]
        # The program with the fewest slots that holds every shard's jobs and groups.
        most_groups = max(map(len, groups))
        slot_count = min(n for n in sizes.slots if n >= max(running) and sizes.groups(n) >= most_groups)
        by_shard = zip(shards, groups, strict=True)
        rows, slots = stacked([decode_inputs(sizes, shard.running, own, slot_count) for shard, own in by_shard])

        # If jobs wait for a slot, the call may end early. A refill has a fixed cost, so an eighth of the slots must
        # have ended by then.
        jobs_wait = bool(self._queue) or sum(shard.load for shard in shards) > sum(running)
        refill = math.ceil(slot_count * len(shards) / 8)
        stop_at_active = max(sum(running) - refill, 0) if jobs_wait else 0
        self._cache, sampled = self.run.decode[slot_count](self._weights, self._cache, rows, slots, stop_at_active)

        sampled = jax.device_get(sampled)
        self.usage.add(self.decoding, rows, slots, sampled.lengths)
        for number, shard in enumerate(shards):
            self._ended += shard.add_sampled(jax.tree.map(operator.itemgetter(number), sampled))
            self.usage.evictions += shard.evictions
            shard.evictions = 0

    def _results(self, jobs: list[Job]) -> dict[Request, Result]:
        spans = np.array([(job.position - len(job.ids), job.position) for job in jobs]).reshape(-1, 2)
        self._context.meter.flops += self.decoding.network.forward_flops(spans, sum(len(job.ids) for job in jobs))
        return {job.request: self._result(job) for job in jobs}

    def _result(self, job: Job) -> Result:
        logprobs = np.concatenate(job.logprobs).tolist() if job.ids else []
        routing = np.concatenate(job.routing) if job.routing else None
        if self.decoding.in_lockstep and len(job.ids) > self._delivered_length:
            # The episode cuts the routing to the tokens that it takes.
            return Result(
                job.ids[: self._delivered_length], logprobs[: self._delivered_length], None, self.version, routing
            )
        reason: StopReason | None = None
        if job.has_stopped:
            reason = "stop"
        elif not job.room:
            reason = "length"
        return Result(job.ids, logprobs, reason, self.version, routing)

"""Decides, for one shard, which jobs hold pages and which of those decode. No clock has a say in it."""

import collections
import functools

from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.engines.jax.blocks import BlockManager, Chunk
from jaxrlhf.engines.jax.decoding import Sampled
from jaxrlhf.engines.jax.jobs import Job
from jaxrlhf.engines.jax.sizing import Sizes
from jaxrlhf.engines.stop_strings import StopStrings, StopWatch


class Scheduler:
    """More jobs may hold pages than there are slots, so that one prefill serves many refills."""

    def __init__(self, sizes: Sizes, tokenizer: Tokenizer) -> None:
        self._sizes = sizes
        self._stop_strings = functools.lru_cache(256)(functools.partial(StopStrings, tokenizer=tokenizer))
        self._cache = sizes.decoding.cache
        self._stop_ids = set(sizes.decoding.stop_ids)
        self._blocks = BlockManager(sizes.decoding, sizes.chunk)
        self.waiting: collections.deque[Job] = collections.deque()
        self.admitted: list[Job] = []  # Oldest first.
        self.running: list[Job] = []  # In the slots.
        self.evictions = 0
        self._chunks: list[Chunk] = []
        self._watches: dict[Job, StopWatch] = {}
        self._promised: list[int] | None = None  # The pages of each pool that the admitted jobs will soon take.

    @property
    def load(self) -> int:
        return len(self.admitted) + len(self.waiting)

    def admit(self) -> None:
        """Takes waiting jobs in order, as long as they can be expected to have room for a while."""
        while self.waiting and len(self.admitted) < self._sizes.capacity:
            if self._promised is None:
                self._promised = self._growth(self.admitted, [0] * len(self._blocks.pools))
            job = self.waiting[0]
            promised = self._growth([job], self._promised)
            chunks = self._blocks.allocate(job, promised if self.admitted else self._promised)
            if chunks is None:
                return
            self._chunks += chunks
            self.admitted.append(self.waiting.popleft())
            self._promised = promised

    def take_chunks(self) -> list[Chunk]:
        """They must be prefilled, in this order, before anything else is asked of the scheduler."""
        chunks, self._chunks, self._promised = self._chunks, [], None
        for job in self.admitted if chunks else ():
            self._blocks.trim(job)
        return chunks

    def schedule(self) -> list[list[int]]:
        """Fills the slots, and finds their pages for one call. Gives the groups of slots that share pages."""
        while True:
            groups = self._fill_slots()
            lacking = [self._blocks.pages_lacking(job, self._cache.steps) for job in self.running]
            if all(sum(lacking) <= pool.free for pool in self._blocks.pools):
                break
            self._evict(self.admitted[-1])
        for job, pages in zip(self.running, lacking, strict=True):
            self._blocks.grow(job, pages)
        return groups

    def advance(self, sampled: Sampled) -> list[Job]:
        """Takes in what the slots sampled, and gives the jobs that have ended."""
        for slot, (job, length) in enumerate(zip(self.running, sampled.lengths.tolist(), strict=False)):
            ids = sampled.ids[slot, :length].tolist()
            stop = self._stop_within(job, ids)
            length = stop or length
            job.ids += ids[:length]
            job.logprobs += sampled.logprobs[slot, :length].tolist()
            if sampled.routing is not None:
                job.routing.append(sampled.routing[slot, :length])
            job.has_stopped = bool(stop) or (length > 0 and job.ids[-1] in self._stop_ids)
            job.source_state = job.state
            self._blocks.trim(job)
        ended = [job for job in self.admitted if not job.room]
        for job in ended:
            self._release(job)
        self._promised = None
        return ended

    def _fill_slots(self) -> list[list[int]]:
        """The oldest go first, or in lockstep the least advanced, as a step then ends at a token count."""
        jobs = (
            sorted(self.admitted, key=lambda job: len(job.ids)) if self._sizes.decoding.in_lockstep else self.admitted
        )
        self.running, slots = [], self._sizes.slots[0]
        groups: list[list[int]] = []
        open_groups: dict[bytes, list[int]] = {}
        for job in jobs:
            if len(self.running) == slots:
                break
            if job.shared_content:
                if len(open_groups.get(job.shared_content, ())) % self._cache.readers == 0:
                    if len(groups) == self._sizes.groups(slots):
                        continue
                    groups.append([])
                    open_groups[job.shared_content] = groups[-1]
                open_groups[job.shared_content].append(len(self.running))
            self.running.append(job)
        return [sorted(group, key=lambda slot: self.running[slot].position) for group in groups]

    def _release(self, job: Job) -> None:
        self._blocks.release(job)
        self.admitted.remove(job)
        self._watches.pop(job, None)

    def _evict(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)
        self.evictions += 1
        if job.request.has_turns:  # Tools' timing decides who is evicted, and prefill would round its tokens anew.
            job.ids, job.logprobs, job.routing = [], [], []

    def _growth(self, jobs: list[Job], beyond: list[int]) -> list[int]:
        each = (self._blocks.growth(job, self._sizes.lookahead) for job in jobs)
        return list(map(sum, zip(beyond, *each, strict=True)))

    def _stop_within(self, job: Job, new: list[int]) -> int | None:
        """How many tokens it takes to reach a stop of the request's own, past which the devices have sampled on."""
        request, ends = job.request, []
        if request.stop_ids:
            ends += [count for count, token in enumerate(new, 1) if token in request.stop_ids]
        if request.stop and new:
            if job not in self._watches:
                strings = self._stop_strings(tuple(request.stop))
                self._watches[job] = StopWatch(strings, request.prompt, [*request.sampled, *job.ids])
            ends += filter(None, [self._watches[job].add(new)])
        return min(ends, default=None)

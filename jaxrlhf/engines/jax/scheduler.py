"""Decides, for one shard, which jobs hold pages and which of those decode. No clock has a say in it."""

import collections
import functools
import operator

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
        if chunks:
            self._blocks.trim(self.admitted)
        return chunks

    def schedule(self) -> list[list[int]]:
        """Fills the slots, and finds their pages for one call. Gives the groups of slots that share pages."""
        while True:
            groups = self._fill_slots()
            lacking = self._blocks.pages_lacking(self.running, self._cache.steps)
            if all(sum(lacking) <= pool.free for pool in self._blocks.pools):
                break
            self._evict(self.admitted[-1])
        self._blocks.grow(self.running, lacking)
        return groups

    def advance(self, sampled: Sampled) -> list[Job]:
        """Takes in what the slots sampled, and gives the jobs that have ended."""
        for slot, (job, length) in enumerate(zip(self.running, sampled.lengths.tolist(), strict=False)):
            ids = sampled.ids[slot, :length].tolist()
            has_stopped = length > 0 and ids[-1] in self._stop_ids
            if (job.request.stop or job.request.stop_ids) and (stop := self._stop_within(job, ids)):
                ids, has_stopped = ids[:stop], True
            job.add(ids, sampled.logprobs[slot, : len(ids)], has_stopped)
            if sampled.routing is not None:
                job.routing.append(sampled.routing[slot, : len(ids)])
            job.source_state = job.state
        self._blocks.trim(self.running)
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
        running: list[Job] = []
        slots, readers = self._sizes.slots[0], self._cache.readers
        most_groups = self._sizes.groups(slots)
        groups: list[list[int]] = []
        open_groups: dict[bytes, list[int]] = {}
        for job in jobs:
            slot = len(running)
            if slot == slots:
                break
            if job.shared_content:
                group = open_groups.get(job.shared_content)
                if group is None or len(group) == readers:
                    if len(groups) == most_groups:
                        continue
                    group = open_groups[job.shared_content] = []
                    groups.append(group)
                group.append(slot)
            running.append(job)
        self.running = running
        position_of = [job.position for job in running].__getitem__
        return [sorted(group, key=position_of) for group in groups]

    def _release(self, job: Job) -> None:
        self._blocks.release(job)
        self.admitted.remove(job)
        self._watches.pop(job, None)

    def _evict(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)
        self.evictions += 1
        if job.request.has_turns:  # Tools' timing decides who is evicted, and prefill would round its tokens anew.
            job.start_again()

    def _growth(self, jobs: list[Job], beyond: list[int]) -> list[int]:
        return list(map(operator.add, beyond, self._blocks.growth(jobs, self._sizes.lookahead)))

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

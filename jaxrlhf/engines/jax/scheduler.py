"""Decides, for one shard, which jobs hold pages and which of those decode. It never looks at a clock."""

import collections
import functools

from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.engines.jax.blocks import BlockManager, Chunk
from jaxrlhf.engines.jax.decoding import Sampled
from jaxrlhf.engines.jax.jobs import Job
from jaxrlhf.engines.jax.sizing import Sizes
from jaxrlhf.engines.stop_strings import StopStrings, StopWatch


class Scheduler:
    """A job is `waiting`, then `admitted` once it holds pages, and also `running` while it has a slot.

    More jobs may be admitted than there are slots, so that one prefill serves many refills of the slots.
    """

    def __init__(self, sizes: Sizes, tokenizer: Tokenizer) -> None:
        self._sizes = sizes
        self._stop_strings = functools.lru_cache(256)(functools.partial(StopStrings, tokenizer=tokenizer))
        self._cache_shape = sizes.decoding.cache_shape
        self._stop_ids = set(sizes.decoding.stop_ids)
        self._blocks = BlockManager(sizes.decoding, sizes.chunk)
        self.waiting: collections.deque[Job] = collections.deque()
        self.admitted: list[Job] = []  # Oldest first.
        self.running: list[Job] = []  # In the slots.
        self.evictions = 0
        self._chunks: list[Chunk] = []
        self._watches: dict[Job, StopWatch] = {}
        # For each pool, how many more pages the admitted jobs will soon take. None: it must be counted again.
        self._promised: list[int] | None = None

    @property
    def load(self) -> int:
        return len(self.admitted) + len(self.waiting)

    def admit(self) -> None:
        """Takes waiting jobs in order, as long as they can be expected to have room for a while."""
        while self.waiting and len(self.admitted) < self._sizes.capacity:
            if self._promised is None:
                self._promised = self._blocks.growth(self.admitted, self._sizes.lookahead)
            job = self.waiting[0]
            growth = self._blocks.growth([job], self._sizes.lookahead)
            promised = [others + own for others, own in zip(self._promised, growth, strict=True)]
            # A job that would be alone needs no room to grow, or it might never be admitted.
            spare = promised if self.admitted else [0] * len(promised)
            chunks = self._blocks.allocate(job, spare)
            if chunks is None:
                return
            self._chunks += chunks
            self.admitted.append(self.waiting.popleft())
            self._promised = promised

    def take_chunks(self) -> list[Chunk]:
        """The chunks of the newly admitted jobs. Prefill them in this order, before any other call of the scheduler."""
        chunks = self._chunks
        self._chunks = []
        self._promised = None
        if chunks:
            self._blocks.trim(self.admitted)
        return chunks

    def schedule(self) -> list[list[int]]:
        """Fills the slots, and assigns their pages for one call. Gives the groups of slots that share pages.

        While there are too few free pages, it evicts the newest job.
        """
        while True:
            groups = self._fill_slots()
            lacking = self._blocks.pages_lacking(self.running, self._cache_shape.steps)
            if all(sum(lacking) <= pool.free for pool in self._blocks.pools):
                break
            self._evict(self.admitted[-1])
        self._blocks.grow(self.running, lacking)
        return groups

    def add_sampled(self, sampled: Sampled) -> list[Job]:
        """Adds what the slots sampled to their jobs. Gives the jobs that have ended, and frees their pages."""
        for slot, (job, length) in enumerate(zip(self.running, sampled.lengths.tolist(), strict=False)):
            ids = sampled.ids[slot, :length].tolist()
            has_stopped = length > 0 and ids[-1] in self._stop_ids
            if job.request.stop or job.request.stop_ids:
                stop = self._stop_within(job, ids)
                if stop:
                    ids = ids[:stop]
                    has_stopped = True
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
        """Sets `running`, and gives the groups of slots that share pages.

        The oldest jobs go first. In lockstep the least advanced do, as a training step then ends at a token count.
        """
        jobs = self.admitted
        if self._sizes.decoding.in_lockstep:
            jobs = sorted(jobs, key=lambda job: len(job.ids))
        running: list[Job] = []
        slots = self._sizes.slots[0]
        readers = self._cache_shape.readers
        most_groups = self._sizes.groups(slots)
        groups: list[list[int]] = []
        open_groups: dict[bytes, list[int]] = {}  # The newest group for each hash of shared pages.
        for job in jobs:
            slot = len(running)
            if slot == slots:
                break
            if job.shared_digest:
                group = open_groups.get(job.shared_digest)
                if group is None or len(group) == readers:
                    if len(groups) == most_groups:
                        continue
                    group = []
                    open_groups[job.shared_digest] = group
                    groups.append(group)
                group.append(slot)
            running.append(job)
        self.running = running
        # A group reads through its first slot's table. With a sliding window, the least advanced holds the most pages.
        return [sorted(group, key=lambda slot: running[slot].position) for group in groups]

    def _release(self, job: Job) -> None:
        self._blocks.release(job)
        self.admitted.remove(job)
        self._watches.pop(job, None)

    def _evict(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)
        self.evictions += 1
        # With turns, its tokens are sampled again. Prefill would round them differently, and so the result would
        # depend on the tools' timing, which decides which job is evicted.
        if job.request.has_turns:
            job.start_again()

    def _stop_within(self, job: Job, new: list[int]) -> int | None:
        """How many of the `new` tokens it takes to reach one of the request's own stops, which the devices ignore."""
        request = job.request
        ends: list[int] = []
        if request.stop_ids:
            ends += [count for count, token in enumerate(new, 1) if token in request.stop_ids]
        if request.stop and new:
            if job not in self._watches:
                strings = self._stop_strings(tuple(request.stop))
                self._watches[job] = StopWatch(strings, request.prompt, [*request.sampled, *job.ids])
            end = self._watches[job].add(new)
            if end:
                ends.append(end)
        return min(ends, default=None)

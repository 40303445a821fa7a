"""Gives one shard's jobs their pages and recurrent states, and finds what prefill must compute for them."""

from typing import NamedTuple

import numpy as np

from jaxrlhf.engines.jax.decoding import Decoding
from jaxrlhf.engines.jax.jobs import Job, Span, spans_of
from jaxrlhf.engines.jax.pages import NO_PAGE, PagePool


class Chunk(NamedTuple):
    """Consecutive tokens that the cache lacks."""

    table: np.ndarray
    shared: int  # 0 for a chunk within the shared pages, so that its keys do not depend on `Job.shared`.
    start: int
    ids: np.ndarray
    source_state: int
    target_state: int


class BlockManager:
    def __init__(self, decoding: Decoding, chunk: int) -> None:
        self._cache_shape = decoding.cache_shape
        self._chunk = chunk
        self._windows = [pool.window for pool in decoding.pools]
        self.pools = [PagePool(pool.pages) for pool in decoding.pools]
        self._states = PagePool(decoding.cache_shape.states) if decoding.network.architecture.is_recurrent else None

    def allocate(self, job: Job, spare: list[int]) -> list[Chunk] | None:
        """Assigns pages for the job's tokens so far, and gives the chunks that fill those that were not cached.

        It gives None, and assigns nothing, if that would leave a pool fewer free pages than its number in `spare`.
        """
        context = job.context()
        spans = spans_of(context.tobytes(), job.shared, self._cache_shape.page)
        keyed_count, skipped_count = self._cached_counts(job, spans)
        last_skipped = spans[skipped_count - 1] if skipped_count else None
        first_pages = self._first_visible_pages(job, last_skipped.end if last_skipped else 0)
        digests_by_pool = [[span.digest for span in spans[first:]] for first in first_pages]
        if not self._has_room(digests_by_pool, spare):
            return None

        job.table = np.full((len(self.pools), self._cache_shape.table_width), NO_PAGE, np.int32)
        job.first_pages = first_pages
        job.page_count = len(spans)
        job.shared_digest = spans[self._cache_shape.pages_for(job.shared) - 1].digest if job.shared else None
        # A page has its hash from now on, before prefill fills it. So the later jobs of a group find it cached.
        for pool, row, first, digests in zip(self.pools, job.table, first_pages, digests_by_pool, strict=True):
            row[first : len(spans)] = pool.take_all(digests)
        if self._states:
            job.snapshots = [self._states.take(last_skipped.digest)] if last_skipped else []
            job.source_state = job.snapshots[0] if last_skipped else NO_PAGE
            job.state = self._states.take()

        snapshot_at = _snapshot_positions(job, spans, keyed_count)
        chunks: list[Chunk] = []
        for span in spans[skipped_count:]:
            chunks += self._chunks(job, context, span, is_reused=span.end in snapshot_at)
        return chunks

    def pages_lacking(self, jobs: list[Job], tokens: int) -> list[int]:
        """For each job, how many more pages it needs in every pool to sample `tokens` more tokens."""
        page = self._cache_shape.page
        lacking = []
        for job in jobs:  # It runs for every job before every call, so it avoids even the calls of `min` and `max`.
            new_tokens = tokens if tokens < job.room else job.room
            own_tokens = job.position - job.shared + new_tokens
            pages = (job.shared + page - 1) // page + (own_tokens + page - 1) // page
            lacking.append(pages - job.page_count if pages > job.page_count else 0)
        return lacking

    def growth(self, jobs: list[Job], tokens: int) -> list[int]:
        """For each pool, how many more pages the jobs will hold after `tokens` more tokens each.

        In a sliding pool a job stops growing, as it releases the pages that leave its window.
        """
        now = self.pages_lacking(jobs, 0)
        later = self.pages_lacking(jobs, tokens)
        if not any(self._windows):
            return [sum(later) - sum(now)] * len(self.pools)
        totals = [0] * len(self.pools)
        most = [self._cache_shape.pages_for(self._cache_shape.longest, window) + 1 for window in self._windows]
        for job, lacks_now, lacks_later in zip(jobs, now, later, strict=True):
            for pool, first in enumerate(self._first_visible_pages(job, job.position)):
                held = job.page_count + lacks_now - first
                totals[pool] += min(lacks_later - lacks_now, max(most[pool] - held, 0))
        return totals

    def grow(self, jobs: list[Job], pages: list[int]) -> None:
        """Adds to each job its number of `pages`, in every pool."""
        for job, count in zip(jobs, pages, strict=True):
            if not count:
                continue
            for column in range(job.page_count, job.page_count + count):
                for row, pool in enumerate(self.pools):
                    job.table[row, column] = pool.take()
            job.page_count += count

    def trim(self, jobs: list[Job]) -> None:
        """Releases the pages and states that the jobs will not read again. Their chunks must have been taken."""
        if any(self._windows):
            for job in jobs:
                self._release_pages(job, self._first_visible_pages(job, job.position))
        if self._states:
            for job in jobs:
                for state in job.snapshots:
                    if state != job.source_state:
                        self._states.release(state)
                job.snapshots = [state for state in job.snapshots if state == job.source_state]

    def release(self, job: Job) -> None:
        self._release_pages(job, [job.page_count] * len(self.pools))
        job.page_count = 0
        if self._states:
            for state in (job.state, *job.snapshots):
                self._states.release(state)

    def _has_room(self, digests_by_pool: list[list[bytes | None]], spare: list[int]) -> bool:
        """Whether each pool can give the pages with these hashes, and keep its `spare` pages free."""
        for pool, digests, kept in zip(self.pools, digests_by_pool, spare, strict=True):
            if sum(not pool.is_held(digest) for digest in digests) > pool.free - kept:
                return False
        return not self._states or self._states.free >= 2  # One state of its own, and a snapshot to go on from.

    def _release_pages(self, job: Job, ends: list[int]) -> None:
        for pool, row, first, end in zip(self.pools, job.table, job.first_pages, ends, strict=True):
            for page in reversed(row[first:end].tolist()):  # A page is of no use without those before it.
                pool.release(page)
        job.first_pages = ends

    def _first_visible_pages(self, job: Job, position: int) -> list[int]:
        """In each pool, the first page that the token at this position sees."""
        if not any(self._windows):
            return [0] * len(self.pools)
        oldest = (max(position + 1 - window, 0) if window else 0 for window in self._windows)
        return [self._cache_shape.place_of(token, job.shared) // self._cache_shape.page for token in oldest]

    def _cached_counts(self, job: Job, spans: list[Span]) -> tuple[int, int]:
        """How many of the first pages prefill can skip: first by the keys alone, and then by recurrent states too."""
        with_keys = 0
        for count in range(len(spans), 0, -1):
            last = spans[count - 1]
            if last.digest and self._has_keys(job, spans, count):
                with_keys = with_keys or count
                if not self._states or self._states.has(last.digest):
                    return with_keys, count
        return with_keys, 0

    def _has_keys(self, job: Job, spans: list[Span], count: int) -> bool:
        """Whether the cache has every page that is seen by the first token after `count` pages."""
        for pool, first in zip(self.pools, self._first_visible_pages(job, spans[count - 1].end), strict=True):
            if not all(pool.has(spans[page].digest) for page in range(count - 1, first - 1, -1)):
                return False
        return True

    def _chunks(self, job: Job, context: np.ndarray, span: Span, is_reused: bool) -> list[Chunk]:
        """Divides one page into chunks. If it `is_reused`, the recurrent state at its end is kept as a snapshot."""
        chunks = []
        shared = job.shared if span.start >= job.shared else 0
        for start in range(span.start, span.end, self._chunk):
            end = min(start + self._chunk, span.end)
            target = job.state
            wants_snapshot = is_reused and span.digest and end == span.end
            if wants_snapshot and self._states and self._states.free:
                target = self._states.take(span.digest)
                job.snapshots.append(target)
            chunks.append(Chunk(job.table, shared, start, context[start:end], job.source_state, target))
            job.source_state = target
        return chunks


def _snapshot_positions(job: Job, spans: list[Span], keyed_count: int) -> set[int]:
    """Where a recurrent model keeps its state, because later requests may go on from there.

    That is at the end of the shared tokens, where the prompt parts from a cached one, and before a next turn.
    """
    positions = {job.shared}
    if keyed_count:
        positions.add(spans[keyed_count - 1].end)
    if job.request.has_turns:
        positions.add(max((span.end for span in spans if span.digest), default=0))
    return positions

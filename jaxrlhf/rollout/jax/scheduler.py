"""Decides, for one shard, which sequences hold pages and which of those decode. No clock has a say in it."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf.rollout.engine import Request
from jaxrlhf.rollout.jax.decoding import Burst, Slots
from jaxrlhf.rollout.jax.pages import Pages
from jaxrlhf.rollout.jax.sizing import Sizes
from jaxrlhf.rollout.stop_strings import StopStrings


@dataclass(eq=False)
class Job:
    """A request, and what has been sampled for it. While it has a row, the scheduler holds its newest tokens."""

    request: Request
    limit: int  # Of `ids`.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stop_string: bool = False
    routing: list[np.ndarray] = field(default_factory=list)  # Of each burst.

    @property
    def position(self) -> int:
        """Of the next token to go through the model. All before it belong in the cache."""
        return len(self.request.prompt) + len(self.request.sampled) + len(self.ids) - 1


class Arrivals(NamedTuple):
    """What a prefill must compute, and where that goes."""

    sequences: list[np.ndarray]
    pages: list[np.ndarray]  # For each pool, [3, new pages]: the page, its sequence, and its first position.
    state_sources: np.ndarray  # [rows]: the sequence after which a new row's recurrent state stands, or -1.


class Scheduler:
    """A sequence with pages has a row. There may be more rows than slots, so that one prefill serves many refills.

    The oldest decode, or with `extra_prompts` the least advanced, since a step then ends at a count of tokens.
    """

    def __init__(self, sizes: Sizes, stop_strings: StopStrings) -> None:
        self._stop_strings, self._reserve = stop_strings, sizes.reserve
        decoding, rows, self._foresight = sizes.decoding, sizes.rows, sizes.foresight
        self._decoding, self._cache, self._lockstep = decoding, decoding.cache, decoding.rollout.extra_prompts > 0
        self._pools = [Pages(decoding.cache, shape, rows) for shape in decoding.pools]
        self.jobs: dict[int, Job] = {}  # By row, oldest first.
        self._free_rows, self._free_prompts = list(range(rows)), set(range(rows, rows + (self._cache.groups or rows)))
        self._state = Slots(*(np.zeros(x.shape[1:], x.dtype) for x in decoding.abstract_slots(rows)))
        # For each row: the holder of its shared pages or -1, its place among their readers, and its pages' end.
        self._prompt, self._lane, self._covered, self._progress = np.zeros((4, rows), int)
        room = decoding.rollout.max_new_tokens + decoding.cache.burst
        self._ids, self._logprobs = np.zeros((rows, room), np.int32), np.zeros((rows, room), np.float32)
        self._arriving: list[tuple[int, int, int, int]] = []  # A holder, a row whose tokens it has, and which of them.
        self._expected: list[int] | None = None
        self.running = np.zeros(0, int)  # The row in each slot.

    def admit(self, group: list[Job]) -> bool:
        """Takes jobs with one prompt, if they can be expected to have room for a while."""
        shared = len(group[0].request.prompt) - 1 if len(group) > 1 and self._free_prompts else 0
        spans = [shared, *(self._soon(job.position, job.limit - len(job.ids)) - shared for job in group)]
        expected = [
            held + sum(self._cache.pages_for(span, pool.shape.window) for span in spans)
            for held, pool in zip(self._expected or self._expected_pages(), self._pools, strict=True)
        ]
        is_full = any(need + self._reserve > pool.shape.pages for need, pool in zip(expected, self._pools, strict=True))
        if is_full or len(group) > len(self._free_rows):
            return False
        self._expected, prompt = expected, self._free_prompts.pop() if shared else -1
        for lane, job in enumerate(group):
            self._seat(row := self._free_rows.pop(), job, shared)
            self._prompt[row], self._lane[row] = prompt, lane
            self._covered[row] = shared + self._cache.page * self._cache.pages_for(job.position - shared)
            self._arriving += [(row, row, shared, job.position)] * (job.position > shared)
        self._arriving += [(prompt, row, 0, shared)] * bool(shared)
        return True

    def take_arrivals(self) -> Arrivals:
        """Gives pages to those that have been admitted since the last call."""
        holders, rows, starts, ends = np.array(self._arriving, int).reshape(-1, 4).T
        self._arriving, self._expected = [], None
        index, first = pages_of(starts, ends, self._cache.page)
        pages, next_positions = [], self._next_positions()[holders[index]]
        for pool in self._pools:
            kept = pool.is_needed(first, next_positions)
            pages.append(np.stack([pool.take(holders[index][kept], first[kept]), index[kept], first[kept]]))
        jobs = [self.jobs[row] for row in rows]
        contexts = (itertools.chain(job.request.prompt, job.request.sampled, job.ids) for job in jobs)
        sequences = [np.fromiter(ids, np.int32, end) for ids, end in zip(contexts, ends, strict=True)]
        by_holder = np.full(2 * len(self._prompt) + 1, -1)
        by_holder[holders] = np.arange(len(holders))
        own = by_holder[: len(self._prompt)]
        return Arrivals(sequences, pages, np.where(own < 0, by_holder[self._prompt], own))

    def choose(self, slots: int) -> list[Job]:
        """Picks the rows for the next burst, and gives them the pages for it. Gives the jobs that had to make room."""
        evicted = []
        while True:
            rows = np.fromiter(self.jobs, int)
            rows = rows[self._progress[rows].argsort(kind="stable")] if self._lockstep else rows
            self.running = rows = rows[:slots]
            ends = self._state.position[rows] + np.minimum(self._state.room[rows], self._cache.burst)
            index, first = pages_of(self._covered[rows], ends, self._cache.page)
            if all(len(index) <= pool.free for pool in self._pools):
                break
            evicted += self._remove([next(reversed(self.jobs))])
        for pool in self._pools:
            pool.take(rows[index], first)
        self._covered[rows] += self._cache.page * np.bincount(index, minlength=len(rows))
        return evicted

    def describe(self, slots: int) -> tuple[list[Any], Slots]:
        """The chosen rows, for a program with so many slots."""
        rows, numbers = self.running, np.arange(len(self.running))
        state = Slots(*(np.zeros((slots, *array.shape[1:]), array.dtype) for array in self._state))
        for own, array in zip(state, self._state, strict=True):
            own[numbers] = array[rows]
        return self._tables(state), state

    def _tables(self, state: Slots) -> list[Any]:
        rows, numbers = self.running, np.arange(len(self.running))
        readers, shares = np.full((2 * len(self._prompt), self._cache.readers), -1, np.int32), self._prompt[rows] >= 0
        readers[rows, 0] = numbers
        readers[self._prompt[rows[shares]], self._lane[rows[shares]]] = numbers[shares]
        return [pool.table(readers, state.shared) for pool in self._pools]

    def advance(self, burst: Burst) -> list[Job]:
        """Takes in what the chosen rows sampled, and gives the jobs that have ended."""
        rows, state = self.running, self._state
        lengths, ids, logprobs = (array[: len(rows)] for array in burst[:3])
        places = rows[:, None], self._progress[rows, None] + np.arange(self._cache.burst)
        self._ids[places], self._logprobs[places] = ids, logprobs
        lengths = self._up_to_stop_strings(lengths) if self._stop_strings.strings else lengths
        for slot, row in enumerate(() if burst.routing is None else rows):
            self.jobs[row].routing.append(burst.routing[slot, : lengths[slot]])
        state.token[rows] = ids[np.arange(len(rows)), lengths - 1]
        for array in (state.position, state.sampled, self._progress):
            array[rows] += lengths
        state.room[rows] -= lengths
        has_ended = (state.room[rows] == 0) | (state.token[rows, None] == self._decoding.stop_ids).any(1)
        return self._finish(rows[has_ended].tolist())

    def shorten(self) -> list[Job]:
        """Follows the jobs' new limits, and gives those that have reached theirs."""
        for row, job in self.jobs.items():
            self._state.room[row] = job.limit - self._progress[row]
        return self._remove([row for row in self.jobs if self._state.room[row] <= 0])

    def _seat(self, row: int, job: Job, shared: int) -> None:
        request, done = job.request, len(job.ids)
        token, seed = (job.ids or request.sampled or request.prompt)[-1], divmod(request.seed, 1 << 32)
        sharpness = self._decoding.sharpness(request.temperature)
        values = Slots(job.limit - done, token, job.position, shared, len(request.sampled) + done, seed, sharpness, row)
        for array, value in zip(self._state, values, strict=True):
            array[row] = value
        self.jobs[row], self._progress[row], self._ids[row, :done] = job, done, job.ids

    def _up_to_stop_strings(self, lengths: np.ndarray) -> np.ndarray:
        """The devices know no text, so they have sampled on to the burst's end."""
        lengths, reach = lengths.copy(), self._stop_strings.reach
        for slot, row in enumerate(self.running.tolist()):
            job, done = self.jobs[row], self._progress[row]
            earlier = [*job.request.sampled[-reach:], *self._ids[row, max(done - reach, 0) : done].tolist()]
            if end := self._stop_strings.end(earlier, self._ids[row, done : done + lengths[slot]].tolist()):
                job.has_stop_string, lengths[slot], self._state.room[row] = True, end, end
        return lengths

    def _finish(self, rows: list[int]) -> list[Job]:
        return self._remove(rows)

    def _hand_over(self, rows: list[int]) -> list[Job]:
        """Their jobs, with all that they have sampled."""
        jobs = [self.jobs[row] for row in rows]
        for row, job in zip(rows, jobs, strict=True):
            newest = row, slice(len(job.ids), self._progress[row])
            job.ids += self._ids[newest].tolist()
            job.logprobs += self._logprobs[newest].tolist()
        return jobs

    def _remove(self, rows: list[int]) -> list[Job]:
        jobs = self._hand_over(rows)
        for row in rows:
            del self.jobs[row]
        self._free_rows += rows
        self._expected, next_positions = None, self._next_positions()
        self._free_prompts.update(prompt for prompt in self._prompt[rows].tolist() if next_positions[prompt] == np.inf)
        self._free_prompts.discard(-1)
        for pool in self._pools:
            pool.release(next_positions)
        return jobs

    def _next_positions(self) -> np.ndarray:
        """For each holder, that of its least advanced sequence."""
        rows, positions = np.fromiter(self.jobs, int), np.full(2 * len(self._prompt) + 1, np.inf)
        positions[rows] = self._state.position[rows]
        np.minimum.at(positions, self._prompt[rows], positions[rows])  # The last takes those that share nothing.
        return positions

    def _soon(self, position: Any, room: Any) -> Any:
        return position + np.minimum(room, self._foresight)

    def _expected_pages(self) -> list[int]:
        rows, state = np.fromiter(self.jobs, int), self._state
        prompts = state.shared[rows][np.unique(self._prompt[rows], return_index=True)[1]]
        spans = np.r_[prompts, self._soon(state.position[rows], state.room[rows]) - state.shared[rows]]
        return [int(self._cache.pages_for(spans, pool.shape.window).sum()) for pool in self._pools]


def pages_of(starts: np.ndarray, ends: np.ndarray, page: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts spans of positions into pages, and gives each page's span and first position."""
    counts = np.maximum(-((starts - ends) // page), 0)
    index = np.repeat(np.arange(len(counts)), counts)
    return index, starts[index] + page * (np.arange(len(index)) - (counts.cumsum() - counts)[index])

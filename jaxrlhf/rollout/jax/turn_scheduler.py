"""Schedules episodes of several turns. One that waits for its tools keeps its row and its pages.

When a tool returns is up to a clock, so nothing here may change a sequence's arithmetic. Hence no sequence is ever
recomputed: where pages run out, it waits for them.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf.rollout.jax.cache import PageLists
from jaxrlhf.rollout.jax.decoding import Extension, Slots
from jaxrlhf.rollout.jax.scheduler import Job, Scheduler, pages_of
from jaxrlhf.rollout.jax.sizing import Sizes
from jaxrlhf.rollout.stop_strings import StopStrings


class Chunk(NamedTuple):
    """Consecutive tokens of one row that the cache lacks."""

    row: int
    start: int
    tokens: list[int]


class TurnScheduler(Scheduler):
    def __init__(self, sizes: Sizes, stop_strings: StopStrings) -> None:
        super().__init__(sizes, stop_strings)
        self._paused: dict[int | None, int] = {}  # Rows, by episode.
        self._answered: dict[int, Job] = {}  # By row: next turns whose new tokens are not in the cache yet.

    def resume(self, job: Job) -> bool:
        """Takes the next turn of an episode, if it is here."""
        if is_here := job.request.episode in self._paused:
            self._answered[self._paused.pop(job.request.episode)] = job
        return is_here

    def release(self, episodes: Collection[int]) -> None:
        self._remove([self._paused.pop(episode) for episode in episodes if episode in self._paused])

    def take_chunks(self) -> Iterator[Chunk]:
        """Seats the next turns for which there are pages, and gives what must be computed before they decode."""
        rows, size = np.array([row for row in self.jobs if row in self._answered], int), self._cache.extension[1]
        for row in self._with_pages(rows, np.array([self._answered[row].position for row in rows], int)).tolist():
            job, cached = self._answered.pop(row), int(self._state.position[row])
            self._seat(row, job, self._state.shared[row])
            for start in range(cached, job.position, size):
                yield Chunk(row, start, list(job.request.prompt[start : min(start + size, job.position)]))

    def describe_chunks(self, chunks: list[Chunk]) -> tuple[list[PageLists], Extension]:
        count, size = self._cache.extension
        rows, starts = np.zeros((2, count), int)
        tokens, active = np.zeros((count, size), int), np.zeros((count, size), bool)
        for index, chunk in enumerate(chunks):
            rows[index], starts[index] = chunk.row, chunk.start
            tokens[index, : len(chunk.tokens)], active[index, : len(chunk.tokens)] = chunk.tokens, True
        arrays = tokens, active, starts[:, None] + np.arange(size), self._state.shared[rows].repeat(size)
        numbers = np.where(self._prompt[rows] >= 0, np.arange(count), -1)
        lists = self._lists(rows, self._prompt[rows], numbers[:, None], numbers)
        return lists, Extension._make([*(array.ravel() for array in arrays), rows])

    def choose(self, slots: int) -> list[Job]:
        rows, state = np.fromiter(self.jobs, int), self._state
        rows = rows[state.room[rows] > 0][:slots]
        self.running = self._with_pages(rows, state.position[rows] + np.minimum(state.room[rows], self._cache.burst))
        return []

    def _with_pages(self, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Gives pages up to `ends` to the first of the rows. Only the oldest may use the reserve, which lets it end."""
        counts = np.maximum(self._cache.pages_for(ends - self._covered[rows]), 0)
        spare = min(pool.free for pool in self._pools) - self._reserve
        is_served = (counts == 0) | (counts.cumsum() <= spare) | (rows == next(iter(self.jobs), -1))
        rows, ends, counts = rows[is_served], ends[is_served], counts[is_served]
        index, first = pages_of(self._covered[rows], ends, self._cache.page)
        for pool in self._pools:
            pool.take(rows[index], first)
        self._covered[rows] += self._cache.page * counts
        return rows

    def _tables(self, state: Slots) -> list[Any]:
        rows, places = np.zeros(len(state.room), int), np.full(len(state.room), -1)
        rows[: len(self.running)], first_prompt = self.running, len(self._prompt)
        [slots] = np.nonzero(self._prompt[self.running] >= 0)
        readers = np.full((self._cache.groups, self._cache.readers), -1)
        places[slots] = (self._prompt[rows[slots]] - first_prompt) * self._cache.readers + self._lane[rows[slots]]
        readers.flat[places[slots]] = slots
        return self._lists(rows, first_prompt + np.arange(self._cache.groups), readers, places)

    def _lists(self, rows: np.ndarray, prompts: np.ndarray, readers: np.ndarray, places: np.ndarray) -> list[PageLists]:
        starts = np.r_[self._state.shared, np.zeros_like(self._state.shared)]
        held = (pool.by_holder(starts) for pool in self._pools)
        return [PageLists(pages[rows], pages[prompts], readers, places) for pages in held]

    def _finish(self, rows: list[int]) -> list[Job]:
        self._state.room[rows] = 0
        self._paused |= {self.jobs[row].request.episode: row for row in rows}
        self._remove([])  # Frees the pages that have left a sliding window.
        return self._hand_over(rows)

    def _soon(self, position: Any, room: Any) -> Any:
        return position + self._foresight  # Its later turns count too.

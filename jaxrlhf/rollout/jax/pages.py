"""The host's record of one pool: who holds each page."""

import numpy as np

from jaxrlhf.rollout.jax.cache import CacheShape, PageTable, PoolShape

_FREE = -1


class Pages:
    """A holder is a number below `rows` for a sequence, and from there on for a shared prompt."""

    def __init__(self, cache: CacheShape, shape: PoolShape, rows: int) -> None:
        self._cache, self.shape, self._rows = cache, shape, rows
        self._holders, self._first_positions = np.full(shape.pages, _FREE), np.zeros(shape.pages, np.int32)

    @property
    def free(self) -> int:
        return int((self._holders == _FREE).sum())

    def take(self, holders: np.ndarray, first_positions: np.ndarray) -> np.ndarray:
        """A page for each, as near to where it will be read as there is one."""
        free, is_own = np.flatnonzero(self._holders == _FREE), holders < self._rows
        assert len(holders) <= len(free)
        pages = free[np.where(is_own, is_own.cumsum() - 1, -(~is_own).cumsum())]
        self._holders[pages], self._first_positions[pages] = holders, first_positions
        return pages

    def is_needed(self, first_positions: np.ndarray, next_positions: np.ndarray) -> np.ndarray:
        """Whether pages hold a token that is within the window of the next one to be decoded."""
        return next_positions - (first_positions + self._cache.page - 1) < (self.shape.window or np.inf)

    def release(self, next_positions: np.ndarray) -> None:
        """Frees what no token will see again. A holder that has gone has an infinite position."""
        self._holders[~self.is_needed(self._first_positions, next_positions[self._holders])] = _FREE

    def by_holder(self, starts: np.ndarray) -> np.ndarray:
        """[holders, pages of the longest sequence]: each one's pages in order, from its position in `starts` on."""
        pages = np.zeros((len(starts), self._cache.pages_for(self._cache.longest)), np.int32)
        holders = self._holders[held := np.flatnonzero(self._holders != _FREE)]
        pages[holders, (self._first_positions[held] - starts[holders]) // self._cache.page] = held
        return pages

    def table(self, readers: np.ndarray, shared: np.ndarray) -> PageTable:
        """Moves the pages that have readers to the pool's ends, and describes that.

        `readers` is [holders, readers], with slots or -1, and `shared` has each slot's number of shared tokens.
        """
        cache, numbers = self._cache, np.arange(self.shape.pages)
        is_read = np.append((readers >= 0).any(1), False)  # The last stands for a free page.
        swaps, counts = [], []
        for is_own, places in ((True, numbers), (False, numbers[::-1])):
            wanted = (is_read[self._holders] & ((self._holders < self._rows) == is_own))[places]
            counts.append(count := int(wanted.sum()))
            swaps.append(pairs := np.stack([places[:count][~wanted[:count]], places[count:][wanted[count:]]], axis=1))
            for array in (self._holders, self._first_positions):
                array[pairs] = array[pairs[:, ::-1]]
        all_swaps, swap_count = np.zeros((len(numbers), 2), np.int32), sum(map(len, swaps))
        all_swaps[:swap_count] = np.concatenate(swaps)
        own, own_pages = numbers[: counts[0]], np.zeros((len(shared), cache.pages_for(cache.longest)), np.int32)
        slots = readers[self._holders[own], 0]
        own_pages[slots, (self._first_positions[own] - shared[slots]) // cache.page] = own
        (own_count, shared_count), by_page = counts, readers.take(self._holders, axis=0)
        return PageTable(all_swaps, swap_count, own_count, shared_count, by_page, self._first_positions, own_pages)

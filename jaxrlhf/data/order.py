"""The order in which examples are trained on. It follows from the seed and the position alone, so resume is exact."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxrlhf.config import Source
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.log import logger

_SHUFFLE, _MIX, _INTERLEAVE = range(3)  # Each use of the seed has random numbers of its own.
_ROUNDING = 1e-9  # 0.3 x 10 must count as a whole 3.


class _Shuffler:
    """A new order of `size` rows for each epoch. The latest is kept, as making one takes O(size)."""

    def __init__(self, size: int, seed: int, source: int) -> None:
        self._size, self._seed, self._source = size, seed, source
        self._epoch, self._order = -1, np.zeros(0, int)

    def order(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng([self._seed, _SHUFFLE, self._source, epoch])
            self._epoch, self._order = epoch, random.permutation(self._size)
        return self._order


class Stream:
    """An endless weighted mix of sources, each shuffled anew whenever it runs out.

    With `mixing="batch"`, each batch has each source's share, rounded up or down so that the errors even out.
    With `mixing="stream"`, each example's source is drawn at random by weight.
    """

    def __init__(
        self,
        datasets: Sequence[Dataset],
        weights: Sequence[float],
        *,
        seed: int,
        mixing: Literal["batch", "stream"],
        names: Sequence[str],
    ) -> None:
        self._datasets, self._seed, self._mixing, self._names = datasets, seed, mixing, names
        self._shares = np.array(weights, float) / sum(weights)
        self._shufflers = [_Shuffler(len(dataset), seed, source) for source, dataset in enumerate(datasets)]
        # Where the last call ended. It only saves working out the earlier batches again.
        self._last_call, self._taken = (0, 0), np.zeros(len(datasets), int)

    @classmethod
    def of(
        cls, sources: Sequence[Source], datasets: Sequence[Dataset], *, seed: int, mixing: Literal["batch", "stream"]
    ) -> "Stream":
        # A source is empty if all its prompts are held out.
        weights = [source.weight if len(dataset) else 0 for source, dataset in zip(sources, datasets, strict=True)]
        names = [source.title for source in sources]
        return cls(datasets, weights, seed=seed, mixing=mixing, names=names)

    def take(self, position: int, count: int) -> list[Any]:
        """The `count` examples after the first `position`, which were taken `count` at a time too."""
        taken = self._taken if self._last_call == (position, count) else self._replay(position, count)
        counts = self._count_by_source(taken, count)
        self._last_call, self._taken = (position + count, count), taken + counts
        batch = [
            example
            for source in np.flatnonzero(counts)
            for example in self._take_from(int(source), int(taken[source]), int(counts[source]))
        ]
        # Interleaved, so that no slice of a batch is all from one source.
        return [batch[index] for index in np.random.default_rng([self._seed, _INTERLEAVE, position]).permutation(count)]

    def _replay(self, position: int, count: int) -> np.ndarray:
        """How many of the first `position` examples each source gave."""
        if len(self._datasets) == 1:
            return np.array([position])
        taken = np.zeros(len(self._datasets), int)
        for size in itertools.chain([position % count], itertools.repeat(count, position // count)):
            taken += self._count_by_source(taken, size)
        return taken

    def _count_by_source(self, taken: np.ndarray, count: int) -> np.ndarray:
        position = int(taken.sum())
        if self._mixing == "stream":
            return np.random.default_rng([self._seed, _MIX, position]).multinomial(count, self._shares)
        exact = self._shares * count
        counts = np.floor(exact + _ROUNDING).astype(int)
        # The places that are left go to the sources furthest behind, among those with a fraction to round up.
        behind = np.where(exact - counts > _ROUNDING, self._shares * (position + count) - taken - counts, -np.inf)
        counts[np.argsort(-behind, kind="stable")[: count - counts.sum()]] += 1
        return counts

    def _take_from(self, source: int, start: int, count: int) -> list[Any]:
        dataset, shuffler = self._datasets[source], self._shufflers[source]
        places = [divmod(index, len(dataset)) for index in range(start, start + count)]
        if new_epochs := [epoch for epoch, place in places if epoch and not place]:
            logger.info(f"{self._names[source]} starts epoch {new_epochs[-1] + 1}.")
        return [dataset[int(shuffler.order(epoch)[place])] for epoch, place in places]


class Epochs:
    """Each row of each source once an epoch, all shuffled together. An epoch's last batch may be short."""

    def __init__(self, datasets: Sequence[Dataset], *, batch_size: int, seed: int) -> None:
        self._datasets, self._batch_size = datasets, batch_size
        self._starts = np.cumsum([0, *map(len, datasets)])
        self._shuffler = _Shuffler(int(self._starts[-1]), seed, source=0)
        self.steps_per_epoch = -(-int(self._starts[-1]) // batch_size)

    def batch(self, step_index: int) -> list[Any]:
        """The examples of a step, counted from 0."""
        epoch, step = divmod(step_index, self.steps_per_epoch)
        rows = self._shuffler.order(epoch)[step * self._batch_size : (step + 1) * self._batch_size]
        sources = np.searchsorted(self._starts, rows, side="right") - 1
        places = rows - self._starts[sources]
        return [self._datasets[source][int(place)] for source, place in zip(sources, places, strict=True)]

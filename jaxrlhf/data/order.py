"""The order in which examples are trained on. It follows from the seed and a small state, so resume is exact."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxrlhf.config import Source
from jaxrlhf.data.curriculum import Resting, Row
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.shares import shares_at
from jaxrlhf.log import logger

_SHUFFLE, _MIX, _INTERLEAVE = range(3)  # Each use of the seed has random numbers of its own.
_ROUNDING = 1e-9  # 0.3 x 10 must count as a whole 3.


class _Shuffler:
    """A new order of `size` rows for each epoch. The latest is kept, as making one takes O(size)."""

    def __init__(self, size: int, seed: int, source: int) -> None:
        self._size = size
        self._seed = seed
        self._source = source
        self._epoch = -1
        self._order = np.zeros(0, int)

    def order(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng([self._seed, _SHUFFLE, self._source, epoch])
            self._order = random.permutation(self._size)
            self._epoch = epoch
        return self._order


@dataclasses.dataclass
class Position:
    """How far a stream has come. Each list has a value for each source."""

    data: list[str]
    """The datasets' fingerprints. The other fields hold only for this data."""
    passed: list[int]
    """The rows that it has gone through, over all epochs. Those that rested count too."""
    given: list[int]
    shares: list[float]
    """Its share of the latest batch."""
    offsets: list[float]
    """A correction for changes of its share. It should have given `share * sum(given) + offset` rows so far."""


class Stream:
    """An endless weighted mix of sources, each shuffled anew whenever it runs out.

    With `mixing="batch"`, each batch has each source's share, rounded up or down so that the errors even out.
    With `mixing="stream"`, each example's source is drawn at random by weight.
    """

    def __init__(
        self, sources: Sequence[Source], datasets: Sequence[Dataset], *, seed: int, mixing: Literal["batch", "stream"]
    ) -> None:
        self._sources = sources
        self._datasets = datasets
        self._seed = seed
        self._mixing = mixing
        self._shufflers = [_Shuffler(len(dataset), seed, source) for source, dataset in enumerate(datasets)]
        self.fingerprints = [dataset.fingerprint for dataset in datasets]

    def __getitem__(self, row: Row) -> Any:
        source, index = row
        return self._datasets[source][index]

    def shares(self, step: int) -> list[float]:
        return shares_at(self._sources, self._datasets, step)

    def draw(self, position: Position, count: int, shares: list[float], resting: Resting | None = None) -> list[Row]:
        """The next batch. It moves `position` on."""
        interleaved = np.random.default_rng([self._seed, _INTERLEAVE, sum(position.given)]).permutation(count)
        rows: list[Row] = []
        for source, wanted in enumerate(self._apportion(position, count, shares)):
            left_out = resting.rows(source) if resting else ()
            if resting and len(left_out) == len(self._datasets[source]):
                indices = resting.wake_oldest(source, wanted)
            else:
                indices = self._next_of(source, position, wanted, np.fromiter(left_out, int))
            rows += [(source, index) for index in indices]
        return [rows[index] for index in interleaved]  # So that no slice of a batch is all from one source.

    def restored(self, stored: dict[str, Any] | None) -> Position | None:
        """The stored position, or None if the run is new, is of an earlier release, or has been given other data."""
        if not stored or stored["data"] != self.fingerprints:
            return None
        return Position(**copy.deepcopy(stored))

    def position_after(self, examples: int, batch_size: int, shares: list[float]) -> Position:
        """The position after this many examples, if the shares and the batch size never change and no row rests."""
        sources = len(self._datasets)
        position = Position(self.fingerprints, [0] * sources, [0] * sources, shares, [0.0] * sources)
        batches, remainder = divmod(examples, batch_size)
        for size in itertools.chain([remainder], itertools.repeat(batch_size, batches)):
            self._apportion(position, size, shares)
        position.passed = list(position.given)
        return position

    def take(self, examples: int, count: int) -> list[Any]:
        """The batch after so many examples, at the first step's shares."""
        shares = self.shares(1)
        return [self[row] for row in self.draw(self.position_after(examples, count, shares), count, shares)]

    def _apportion(self, position: Position, count: int, new_shares: list[float]) -> list[int]:
        """How many of a batch's examples each source gives. `position` counts them as given."""
        shares = np.array(new_shares)
        given = np.array(position.given)
        total = int(given.sum())
        offsets = position.offsets + (position.shares - shares) * total
        if self._mixing == "stream":
            counts = np.random.default_rng([self._seed, _MIX, total]).multinomial(count, shares)
        else:
            exact = shares * count
            counts = np.floor(exact + _ROUNDING).astype(int)
            # The places that are left go to the sources furthest behind, among those with a fraction to round up.
            due = shares * (total + count) + offsets
            behind = np.where(exact - counts > _ROUNDING, due - given - counts, -np.inf)
            counts[np.argsort(-behind, kind="stable")[: count - counts.sum()]] += 1
        position.given = (given + counts).tolist()
        position.shares = new_shares
        position.offsets = offsets.tolist()
        return counts.tolist()

    def _next_of(self, source: int, position: Position, count: int, left_out: np.ndarray) -> list[int]:
        indices: list[int] = []
        new_epoch = 0
        while len(indices) < count:
            missing = count - len(indices)
            epoch, place = divmod(position.passed[source], len(self._datasets[source]))
            if place == 0:
                new_epoch = epoch
            ahead = self._shufflers[source].order(epoch)[place : place + missing + len(left_out)]
            chosen = np.flatnonzero(~np.isin(ahead, left_out))[:missing]
            indices += ahead[chosen].tolist()
            if len(chosen) == missing:
                position.passed[source] += int(chosen[-1]) + 1
            else:
                position.passed[source] += len(ahead)
        if new_epoch:
            logger.info(f"{self._sources[source].title} starts epoch {new_epoch + 1}.")
        return indices


class Epochs:
    """Each row of each source once an epoch, all shuffled together. An epoch's last batch may be short."""

    def __init__(self, datasets: Sequence[Dataset], *, batch_size: int, seed: int) -> None:
        self._datasets = datasets
        self._batch_size = batch_size
        self._starts = np.cumsum([0, *map(len, datasets)])
        self._shuffler = _Shuffler(int(self._starts[-1]), seed, source=0)
        self.steps_per_epoch = math.ceil(int(self._starts[-1]) / batch_size)

    def batch(self, step_index: int) -> list[Any]:
        """The examples of a step, counted from 0."""
        epoch, step = divmod(step_index, self.steps_per_epoch)
        rows = self._shuffler.order(epoch)[step * self._batch_size : (step + 1) * self._batch_size]
        sources = np.searchsorted(self._starts, rows, side="right") - 1
        places = rows - self._starts[sources]
        return [self._datasets[source][int(place)] for source, place in zip(sources, places, strict=True)]

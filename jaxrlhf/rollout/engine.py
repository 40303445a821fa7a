"""What every engine takes and gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxrlhf.runtime.programs import Program


@dataclass(frozen=True)
class Order:
    """A prompt and a seed for each sample. Groups of `each` samples in a row share a prompt."""

    prompts: Sequence[list[int]]
    seeds: np.ndarray
    each: int = 1
    greedy: bool = False


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # The stop token included.
    logprobs: list[float]  # Under the distribution that each was drawn from, temperature and truncation included.
    finished: bool
    version: int = 0  # How many steps the weights that made it had been through.


Waves = Iterator[dict[int, Reply]]  # Whole groups as they finish, by the samples' places in the order.


class Engine(Protocol):
    programs: list[Program]

    def take_metrics(self) -> dict[str, float]:
        """Counts are since the last call."""

    def running(self) -> AbstractContextManager[None]:
        """Holds whatever the engine needs outside this process."""

    def start(self, order: Order, version: int) -> Callable[[int], Waves]:
        """The function that it gives takes the actor's version by then, and waits for the replies."""


def sample_seeds(count: int, *context: int) -> np.ndarray:
    """A 64-bit seed for each sample, which follows from the context, such as seed and step, and its index alone."""
    return np.random.SeedSequence(context).generate_state(count, np.uint64)

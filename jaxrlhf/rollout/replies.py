"""What every engine takes and gives."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # The stop token included.
    logprobs: list[float]  # Under the distribution that each was drawn from, temperature and truncation included.
    finished: bool


def sample_seeds(count: int, *context: int) -> np.ndarray:
    """A 64-bit seed for each sample, which follows from the context, such as seed and step, and its index alone."""
    return np.random.SeedSequence(context).generate_state(count, np.uint64)

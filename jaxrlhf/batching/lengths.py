"""What batch shapes need to know of the data's lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrlhf.data.dataset import Dataset


@dataclass(frozen=True)
class Lengths:
    longest: int  # Of one sequence.
    longest_example: int  # A pair counts with both its sides, as it does in the mean and the deviation.
    mean: float
    deviation: float

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> "Lengths":
        return cls.of_array(np.concatenate([dataset.lengths for dataset in datasets]))

    @classmethod
    def of_array(cls, lengths: np.ndarray) -> "Lengths":
        totals = lengths.reshape(len(lengths), -1).sum(1)
        usual = np.minimum(totals, np.quantile(totals, 0.99))  # A few long rows get batch sizes of their own.
        return cls(int(lengths.max()), int(totals.max()), float(usual.mean()), float(usual.std()))

    def followed_by(self, tokens: int) -> "Lengths":
        return Lengths(self.longest + tokens, self.longest_example + tokens, self.mean + tokens, self.deviation)

    def ample(self, examples: int) -> float:
        """A number of tokens that few batches of this many examples exceed."""
        return min(examples * self.longest_example, examples * self.mean + 2 * math.sqrt(examples) * self.deviation)

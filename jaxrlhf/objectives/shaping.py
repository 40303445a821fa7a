"""What happens to a reward between scoring and advantages."""

from typing import NamedTuple

import numpy as np

OUTLIER_DEVIATIONS = 10.0  # What an outlier counts as, once standardised.
_OUTLIER_FACTOR = 1e6


class Moments(NamedTuple):
    """The count, mean and variance of all rewards so far."""

    samples: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, rewards: np.ndarray) -> "Moments":
        """Chan et al.'s update for a batch. NaN, which stands for no score, is left out."""
        rewards = rewards[~np.isnan(rewards)]
        if not len(rewards):
            return self
        samples = self.samples + len(rewards)
        share = len(rewards) / samples
        shift = float(rewards.mean()) - self.mean
        variance = (1 - share) * self.variance + share * float(rewards.var()) + share * (1 - share) * shift**2
        return Moments(samples, self.mean + share * shift, variance)

    def outliers(self, rewards: np.ndarray) -> np.ndarray:
        """A mask of the rewards so large that, once included, they would standardise all later ones to one value."""
        sizes = np.abs(rewards[~np.isnan(rewards)])
        is_first_batch = not self.samples and len(sizes) > 0
        usual = np.median(sizes) if is_first_batch else np.hypot(self.mean, np.sqrt(self.variance))
        return np.abs(rewards) > _OUTLIER_FACTOR * max(usual, 1)

    @property
    def deviation(self) -> float:
        return float(np.sqrt(self.variance + 1e-8))

    def standardize(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards - self.mean) / self.deviation


def overlong_share(lengths: np.ndarray, max_tokens: int | np.ndarray, buffer: int) -> np.ndarray:
    """DAPO's soft penalty (Yu et al., 2025): 0 until `buffer` tokens before the limit, then rising to 1 at it."""
    return np.maximum(lengths - (max_tokens - buffer), 0) / max(buffer, 1)

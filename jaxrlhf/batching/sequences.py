"""What a model pass is asked for."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrlhf.data.examples import Tokens


@dataclass(frozen=True)
class TokenSequence:
    """A sequence to run through a model, and the places whose outputs are wanted: its targets."""

    ids: np.ndarray  # [tokens]
    read_at: np.ndarray  # [targets], indices into ids
    labels: np.ndarray  # [targets], the token that each target predicts
    positions: np.ndarray | None = None  # [tokens], where they are not 0, 1, 2, ...
    token_types: np.ndarray | None = None  # [tokens], where they are not all 0

    @classmethod
    def predicting(cls, tokens: Tokens) -> "TokenSequence":
        """Reads just before each masked token. What follows the last such place cannot matter, and is left out."""
        [targets] = np.nonzero(tokens.loss_mask)
        return cls(tokens.ids[: targets[-1]], targets - 1, tokens.ids[targets])

    @classmethod
    def completing(cls, prompt: list[int], ids: list[int], sampled: Sequence[bool] | None = None) -> "TokenSequence":
        """Reads just before each of the `ids` after the prompt, or before those that were sampled."""
        whole = as_array(prompt + ids, np.int32)
        if ids and (sampled is None or all(sampled)):
            return cls(whole[:-1], np.arange(len(prompt) - 1, len(whole) - 1), whole[len(prompt) :])
        targets = len(prompt) + np.flatnonzero(sampled or ())
        return cls(whole[: targets.max(initial=0)], targets - 1, whole[targets])

    @classmethod
    def reading(cls, ids: Sequence[int] | np.ndarray, index: int) -> "TokenSequence":
        """Reads at one token, as a classifier does."""
        return cls(np.asarray(ids, np.int32), np.array([index]), np.zeros(1, np.int32))


def as_array(values: Sequence[float], dtype: type[np.generic]) -> np.ndarray:
    """A read-only array. NumPy's own conversion of a list takes three times as long."""
    return np.frombuffer(struct.pack(f"{len(values)}{np.dtype(dtype).char}", *values), dtype)

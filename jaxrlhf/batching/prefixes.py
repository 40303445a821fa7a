"""Common prefixes of token sequences."""

import itertools
from collections.abc import Sequence

import numpy as np


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def depth_first(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order in which sequences with a common prefix are adjacent, and what each shares with the one before it."""
    if not len(sequences):
        return [], []
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(np.int32, copy=False).tobytes())
    shared = [common_length(sequences[before], sequences[index]) for before, index in itertools.pairwise(order)]
    return order, [0, *shared]

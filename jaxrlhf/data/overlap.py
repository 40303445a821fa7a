"""Keeps the prompts that are evaluated on out of training."""

import hashlib
import json
from collections.abc import Collection, Sequence

import numpy as np

from jaxrlhf.data.dataset import Dataset
from jaxrlhf.log import logger


class Overlap:
    """Finds the held-out prompts in other data.

    An environment makes its problem from a row's columns too, so those count as well in the tasks `with_columns`.
    """

    def __init__(self, held_out: Sequence[Dataset], *, with_columns: Collection[int]) -> None:
        self._with_columns = with_columns
        self._held_out = self._keys(held_out)

    def to_exclude(self, groups: Sequence[Sequence[Dataset]]) -> list[int]:
        """The keys of the shared prompts, or none if a group of sources would have no rows left."""
        if not len(self._held_out):
            return []
        keys = [self._keys(group) for group in groups if group]
        if any(among(own, self._held_out).all() for own in keys):
            return []
        return np.intersect1d(np.concatenate(keys), self._held_out).tolist()

    def without(self, excluded: list[int], dataset: Dataset, title: str) -> Dataset:
        if not excluded:
            return dataset
        is_excluded = among(self._keys([dataset]), np.array(excluded, np.uint64))
        if not is_excluded.any():
            return dataset
        count = f"{is_excluded.sum():,} of {len(dataset):,} examples"
        logger.warning(f"{title}: {count} are taken out of training, as their prompts are held out.")
        return dataset.select(np.flatnonzero(~is_excluded))

    def count_trained_on(self, trained: Sequence[Dataset]) -> int:
        count = int(among(self._held_out, self._keys(trained)).sum()) if len(self._held_out) else 0
        if count:
            logger.warning(
                f"{count:,} of the {len(self._held_out):,} evaluated examples have a prompt that is trained on, so "
                "their scores do not show how the model does on new prompts. Use other prompts in eval_data."
            )
        return count

    def _keys(self, datasets: Sequence[Dataset]) -> np.ndarray:
        keys = [np.zeros(0, np.uint64)]
        for dataset in datasets:
            has_columns = dataset.task in self._with_columns and dataset.column_names
            keys.append(_keys_with_columns(dataset) if has_columns else dataset.prompt_keys)
        return np.concatenate(keys)


def _keys_with_columns(dataset: Dataset) -> np.ndarray:
    keys = dataset.prompt_keys
    for row, (_, _, columns, *_) in enumerate(dataset.details()):
        filled = {name: value for name, value in columns.items() if value is not None}
        if filled:
            digest = hashlib.blake2b(json.dumps(filled, sort_keys=True).encode(), digest_size=8).digest()
            keys[row] ^= np.uint64(int.from_bytes(digest))
    return keys


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(keys, others, kind="sort")  # NumPy 2.0's other kind overflows on 64-bit keys.

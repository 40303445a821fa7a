"""The sizes of microbatches."""

import math
from dataclasses import dataclass

import numpy as np

from jaxrlhf.batching.microbatches import Microbatch


@dataclass(frozen=True)
class BatchShape:
    """The sizes of every microbatch of one kind."""

    shards: int
    tokens: int
    rows: int
    row_length: int
    shorter: tuple[int, ...] = ()  # Smaller values of `tokens`, for microbatches that are far from full.

    @classmethod
    def fitting(
        cls,
        shards: int,
        tokens: int,
        longest: int,
        *,
        typical: float | None = None,
        reuse: float = 1,
        longest_group: int = 0,
        multiple: int = 8,
        is_plain: bool = False,
    ) -> "BatchShape":
        """About `tokens` a shard, and at least the longest sequence, or the longest group that must stay together.

        The `typical` length of a sequence, and the number of sequences that `reuse` a token on average, size the
        attention rows. A wrong guess costs only speed.
        """
        tokens = _round_up(max(tokens, longest, longest_group), multiple)
        row_length = _round_up(longest, multiple)
        typical = typical or longest / 2
        per_row = max(row_length / typical - 0.5, 1)  # Half a sequence's room is lost at the end of a row.
        rows = max(math.ceil(1.1 * reuse * tokens / typical / per_row), 2)  # A spare row is cheaper than a microbatch.
        if reuse == 1 and rows * row_length**2 >= tokens**2:
            rows, row_length = 1, tokens  # One long row is then less work.
        elif is_plain and line_is_cheaper(tokens, rows, row_length):
            rows *= 3  # They only describe the mask then, and should never be what fills up.
        return cls(shards, tokens, rows, row_length)

    def empty(self) -> Microbatch:
        def zeros(*shape: int, dtype: type = np.int32) -> np.ndarray:
            return np.zeros((self.shards, *shape), dtype)

        line, cells = self.tokens, (self.rows, self.row_length)
        return Microbatch(
            token_ids=zeros(line),
            positions=zeros(line),
            token_types=zeros(line),
            cell_indices=zeros(*cells),
            segment_ids=zeros(*cells),
            token_cell_indices=zeros(line),
            target_indices=zeros(line),
            target_labels=zeros(line),
            target_sequences=zeros(line),
            target_mask=zeros(line, dtype=bool),
        )


def line_is_cheaper(tokens: int, rows: int, row_length: int) -> bool:
    """Whether attention under a free mask is less work on the line itself, of which it skips about a third."""
    return 2 * tokens**2 <= 3 * rows * row_length**2


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

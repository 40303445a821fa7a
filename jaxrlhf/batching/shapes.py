"""The sizes of microbatches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrlhf.batching.microbatches import Microbatch

_MOST_LONGER = 3  # How many sizes above the usual one there may be.
_LONGER_RATIO = 2.5  # The largest ratio between neighbouring sizes, where that many sizes allow it.
# Below these two, a further size saves less than it takes to compile.
_FEW_TOKENS = 384
_SHORT_SEQUENCE = 96
# A recurrent layer stores a state wherever sequences part, so a shard may have only one sequence for so many slots.
RECURRENT_SPACING = 16


@dataclass(frozen=True)
class BatchShape:
    """The few sizes that the microbatches of one kind may have, in tokens for each shard."""

    shards: int
    tokens: int  # The usual size.
    others: tuple[int, ...] = ()  # Shorter ones for what is left over, and longer ones for batches with long rows.
    shares_prefixes: bool = True  # Not in an encoder, whose tokens depend on what follows them.
    spacing: int = 0  # See `most_sequences`.

    @classmethod
    def fitting(cls, shards: int, tokens: int, longest: int, multiple: int, shorter: Sequence[float]) -> "BatchShape":
        """A usual size of about `tokens`, the `shorter` fractions of that, and larger sizes that hold `longest`."""
        if longest <= max(1.5 * tokens, _FEW_TOKENS):
            tokens = max(tokens, longest)
        ratio = longest / tokens
        steps = min(math.ceil(math.log(ratio, _LONGER_RATIO)), _MOST_LONGER)
        others = [longest / ratio ** (step / steps) for step in range(steps)]
        if tokens >= _FEW_TOKENS and longest >= _SHORT_SEQUENCE:
            others += [tokens * share for share in shorter]
        usual = round_up(tokens, multiple)
        return cls(shards, usual, tuple({round_up(size, multiple) for size in others} - {usual}))

    @property
    def sizes(self) -> list[int]:
        return sorted({self.tokens, *self.others})

    def size_for(self, tokens: int) -> int:
        """The smallest size that holds this many tokens, or else the largest."""
        return next((size for size in self.sizes if size >= tokens), self.sizes[-1])

    def empty(self, size: int) -> Microbatch:
        batch = Microbatch(*np.zeros((len(Microbatch._fields), self.shards, size), np.int32))
        batch.subtree_ends[:] = np.arange(size) + 1
        batch.parents[:] = -1
        return batch._replace(target_mask=np.zeros((self.shards, size), bool))


def most_sequences(size: int, spacing: int) -> int:
    """How many sequences a shard of this size may have. A pair always fits."""
    return max(size // spacing, 2) if spacing else size


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple

"""Which tokens of a packed sequence see which. All of this works on NumPy's arrays as on JAX's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

KEPT = "attention_output"  # The name under which the backward pass keeps what a kernel gave.


class Places(NamedTuple):
    """Where some tokens stand in a packed sequence. `Microbatch` describes the fields."""

    indices: Any
    positions: Any
    subtree_ends: Any

    @classmethod
    def in_blocks(cls, block: int, positions: Any, subtree_ends: Any) -> "Places":
        """The places as [blocks, block], from arrays of [tokens]. Unused slots pad the last block."""
        xp = positions.__array_namespace__()
        used = len(positions)
        indices = xp.arange(used + -used % block, dtype=positions.dtype)
        padded = xp.concat([positions, 0 * indices[used:]]), xp.concat([subtree_ends, indices[used:] + 1])
        return cls(*(array.reshape(-1, block) for array in (indices, *padded)))

    def at(self, index: Any) -> "Places":
        return Places(*(array[index] for array in self))


@dataclass(frozen=True)
class Pattern:
    """Which tokens of its own sequence a token sees, and the cap on its scores."""

    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    key_group: int | None = None  # A query may skip keys in groups of this many positions.

    def mask(self, queries: Places, keys: Places, skipped: Any = None) -> Any:
        """[queries, keys]. `skipped` is [queries, bytes], with a bit for each group along a sequence, lowest first."""
        mask = self.sees(queries.at(np.s_[:, None]), keys)
        if skipped is None:
            return mask
        byte, bit = divmod(keys.positions // self.key_group, 8)
        is_skipped = (skipped[:, byte] >> bit.astype(skipped.dtype)) & 1
        return mask & (is_skipped == 0)

    def sees(self, queries: Places, keys: Places) -> Any:
        """Whether each query sees each key, element by element."""
        if not self.causal:
            mask = queries.subtree_ends == keys.subtree_ends
        else:
            mask = (keys.indices <= queries.indices) & (queries.indices < keys.subtree_ends)
        if self.window is None:
            return mask
        distance = queries.positions - keys.positions
        return mask & (distance < self.window) & (distance > -self.window)

    def live(self, queries: Places, keys: Places) -> Any:
        """[query blocks, key blocks]: False only where no query of the block sees any key of the other block."""
        first = queries.indices[:, :1]
        last = queries.indices[:, -1:]
        reach = last + 1 if self.causal else queries.subtree_ends[:, -1:]
        live = (keys.indices[:, 0] < reach) & (keys.subtree_ends.max(1) > first)
        if self.window is None:
            return live
        return live & (queries.positions.min(1)[:, None] - keys.positions.max(1) < self.window)


class Visits(NamedTuple):
    """For each block on one side, the blocks on the other side that it must be multiplied with."""

    order: Any  # [blocks, blocks], with the blocks to visit first.
    counts: Any

    @classmethod
    def of(cls, live: Any) -> "Visits":
        return cls((~live).argsort(axis=1), live.sum(1))

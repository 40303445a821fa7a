"""The one batch format that every model pass takes.

Each data-parallel shard has one packed sequence: the prefix tree of its sequences, in depth-first order. So what
sequences have in common, such as a system prompt or a group's prompt, stands once. A token's descendants follow it
directly, and they are the tokens that see it, so one number for each token is the whole attention mask.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxrlhf.batching.shapes import BatchShape


class Microbatch(NamedTuple):
    """On the host or on devices. Each array is [shards, size], and its used slots come first."""

    token_ids: Any
    positions: Any
    token_types: Any  # The segment of a text pair, for encoders that tell them apart.
    subtree_ends: Any  # Token j is seen by the tokens from j up to this. An unused slot sees only itself.
    parents: Any  # The token before it in its sequence, or -1.
    target_indices: Any  # Which token each target reads.
    target_labels: Any
    target_sequences: Any  # The sequence's number in the shard. Its targets are adjacent.
    target_mask: Any

    @property
    def size(self) -> int:
        return self.token_ids.shape[1]

    @property
    def used(self) -> Any:
        """In a decoder, which slots can matter to a target."""
        last_read = ((self.target_indices + 1) * self.target_mask).max(1, keepdims=True) - 1
        return np.arange(self.size) <= last_read


@dataclass(frozen=True)
class PlacedMicrobatch:
    """A batch, and where its targets belong in a flat array along the targets of all sequences."""

    batch: Microbatch
    # Each sequence's place in the batch and in a flat array. Slices copy many times faster than indices do.
    places: list[tuple[tuple[int, slice], slice]]

    def take(self, values: np.ndarray | float) -> np.ndarray:
        """Lays a flat array, or one value for all, along the targets, with 0 in unused slots."""
        values = np.asarray(values)
        if not values.ndim:
            return np.where(self.batch.target_mask, values, 0)
        taken = np.zeros((*self.batch.target_mask.shape, *values.shape[1:]), values.dtype)
        for in_batch, in_flat in self.places:
            taken[in_batch] = values[in_flat]
        return taken

    def put(self, values: np.ndarray, flat: np.ndarray) -> None:
        for in_batch, in_flat in self.places:
            flat[in_flat] = values[in_batch]


@dataclass(frozen=True)
class Packed:
    """Sequences as microbatches."""

    microbatches: list[PlacedMicrobatch]
    flat_size: int  # The targets of all sequences, with those that were left out.
    spans: np.ndarray  # [sequences, 2]: the start and end of the tokens that each adds to its shard.
    shape: "BatchShape"

    @property
    def token_count(self) -> int:
        """The tokens in all shards. What a shard's sequences share counts once."""
        return int(np.diff(self.spans).sum())

    @property
    def target_count(self) -> int:
        return sum(int(np.count_nonzero(placed.batch.target_mask)) for placed in self.microbatches)

    @property
    def slot_count(self) -> int:
        return sum(placed.batch.token_ids.size for placed in self.microbatches)

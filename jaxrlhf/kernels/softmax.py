"""The softmax of attention, taken over one block of keys after another (Milakov and Gimelshein, 2018).

These functions run in plain JAX and inside Pallas kernels alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

HIDDEN = -1e30  # The score of a key that is not seen. Not -inf, which would make -inf minus -inf a NaN.


def softcap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def along_rows(column: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats each row's value along the row. A TPU kernel holds such values with a last axis of 1."""
    return jax.lax.broadcast_in_dim(column, like.shape, range(column.ndim))


class RunningSoftmax(NamedTuple):
    """The softmax's state after the keys so far."""

    peak: jax.Array  # [..., queries]
    total: jax.Array
    output: jax.Array  # [..., queries, head_dim], not yet divided by the total.

    def including(
        self, scores: jax.Array, seen: jax.Array, add_values: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> "RunningSoftmax":
        """The state after one more block of keys. A query that sees none of them keeps its state exactly.

        `add_values(output, weights)` adds the block's weighted values.
        """
        keepdims = self.peak.ndim == scores.ndim
        scores = jnp.where(seen, scores, HIDDEN)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=keepdims))
        weights = jnp.where(seen, jnp.exp(scores - along_rows(peak, scores)), 0.0)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(-1, keepdims=keepdims)
        return RunningSoftmax(peak, total, add_values(along_rows(decay, self.output) * self.output, weights))

    def result(self) -> tuple[jax.Array, jax.Array]:
        """The output and the scores' log-sum-exp. For a query that saw no key, they are 0 and `HIDDEN`."""
        total = jnp.maximum(self.total, 1.0)
        return self.output / along_rows(total, self.output), self.peak + jnp.log(total)

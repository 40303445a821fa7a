"""Losses for each token or pair.

None of them averages. The caller multiplies by weights from `averaging_weights`, which are fixed before the batch is
split, so the sums over microbatches add up to the whole batch's mean exactly.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.objectives.kl import safe_ratio


def averaging_weights(mask: np.ndarray, average: str) -> np.ndarray:
    """Each token's share of the loss, for a [samples, max tokens] mask. Samples with no token do not count."""
    lengths = mask.sum(1, keepdims=True)
    samples = np.count_nonzero(lengths)
    count = {"token": lengths.sum(), "sequence": lengths * samples, "constant": samples * mask.shape[1]}[average]
    return (mask / np.maximum(count, 1)).astype(np.float32)


def clipped_policy_loss(
    log_ratio: jax.Array, advantages: jax.Array, clip_low: float, clip_high: float, dual_clip: float | None
) -> tuple[jax.Array, jax.Array]:
    """-min(ratio A, clip(ratio) A) (Schulman et al., 2017), and whether the clip took effect.

    `dual_clip` bounds the loss at -dual_clip A where A is negative (Ye et al., 2020).
    """
    chex.assert_equal_shape([log_ratio, advantages])
    ratio = safe_ratio(log_ratio)
    ceiling = jnp.where(advantages < 0, dual_clip or jnp.inf, 1 + clip_high)
    floor = jnp.where(advantages < 0, 1 - clip_low, 0)
    clipped = (ratio > ceiling) | (ratio < floor)
    return -advantages * jnp.where(clipped, jnp.where(ratio > ceiling, ceiling, floor), ratio), clipped & (
        advantages != 0
    )


def importance_weights(old_logprobs: jax.Array, sampler_logprobs: jax.Array, cap: float) -> jax.Array:
    """min(trainer's probability / sampler's, cap): truncated importance sampling (Ionides, 2008)."""
    chex.assert_equal_shape([old_logprobs, sampler_logprobs])
    return jnp.exp(jnp.minimum(old_logprobs - sampler_logprobs, jnp.log(cap)))


def sequence_log_ratio(log_ratio: jax.Array, sequence_ids: jax.Array, mask: jax.Array) -> jax.Array:
    """GSPO (Zheng et al., 2025) in its token form: the value is the sequence's mean, the gradient each token's own."""
    means = sum_by_sequence(log_ratio, sequence_ids, mask) / jnp.maximum(sum_by_sequence(1.0, sequence_ids, mask), 1)
    return log_ratio + jax.lax.stop_gradient(jnp.take_along_axis(means, sequence_ids, axis=1) - log_ratio)


def sum_by_sequence(values: jax.Array | float, sequence_ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Sums [rows, tokens] values by sequence. Entry i of a row is the sum of that row's sequence i."""
    add_up = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, len(ids)))
    return add_up(jnp.where(mask, values, 0.0), sequence_ids)


def clipped_value_loss(values: jax.Array, old_values: jax.Array, returns: jax.Array, clip: float | None) -> jax.Array:
    """Half the larger squared error of the value, and of the value held within `clip` of its old one."""
    chex.assert_equal_shape([values, old_values, returns])
    error = jnp.square(values - returns)
    if clip is not None:
        error = jnp.maximum(error, jnp.square(old_values + jnp.clip(values - old_values, -clip, clip) - returns))
    return error / 2


def ranking_loss(chosen: jax.Array, rejected: jax.Array, margin: jax.Array, center_coef: float) -> jax.Array:
    """-log sigmoid(chosen - rejected - margin) + center_coef (chosen + rejected)^2 (Eisenstein et al., 2023)."""
    return -jax.nn.log_sigmoid(chosen - rejected - margin) + center_coef * jnp.square(chosen + rejected)


def preference_loss(chosen: jax.Array, rejected: jax.Array, beta: float, kind: str) -> jax.Array:
    """From each reply's log(policy / reference), with h = chosen - rejected.

    dpo: -log sigmoid(beta h) (Rafailov et al., 2023). ipo: (h - 1 / (2 beta))^2 (Azar et al., 2023).
    """
    gap = chosen - rejected
    return jnp.square(gap - 1 / (2 * beta)) if kind == "ipo" else -jax.nn.log_sigmoid(beta * gap)

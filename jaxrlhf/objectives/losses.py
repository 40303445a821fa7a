"""Losses for each token or pair.

None of them averages. The caller multiplies by weights from `averaging_weights`, which are fixed before the batch is
split, so the sums over microbatches add up to the minibatch's mean exactly.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

_MOST_LOGPROB = -1e-6  # At a probability of 1, the odds would be infinite.


def averaging_weights(lengths: np.ndarray, average: str, max_tokens: int) -> np.ndarray:
    """For each sample, the share of the loss that each of its tokens has. Samples of length 0 do not count."""
    samples = np.count_nonzero(lengths)
    count_by_average = {"token": lengths.sum(), "sequence": lengths * samples, "constant": samples * max_tokens}
    count = count_by_average[average]
    return (lengths > 0) * np.asarray(1 / np.maximum(count, 1), np.float32)


def importance_weights(
    log_weights: jax.Array, cap: float, floor: float = 0.0, judged: jax.Array | None = None
) -> jax.Array:
    """From log(trainer's probability / sampler's): min(weight, cap), truncated importance sampling (Ionides, 2008).

    It is 0 where the log-weight `judged`, which may be the token's own or its sequence's mean, is out of bounds.
    """
    weights = jnp.exp(jnp.minimum(log_weights, jnp.log(cap)))
    if judged is None:
        return weights
    is_out_of_bounds = (judged < jnp.log(floor)) | (judged > jnp.log(cap))
    return jnp.where(is_out_of_bounds, 0, weights)


def sequence_means(values: jax.Array, sequence_ids: jax.Array, mask: jax.Array) -> jax.Array:
    """At each of [rows, tokens], the mean over its sequence."""
    sums = sum_by_sequence(values, sequence_ids, mask)
    lengths = sum_by_sequence(1.0, sequence_ids, mask)
    means = sums / jnp.maximum(lengths, 1)
    return jnp.take_along_axis(means, sequence_ids, axis=1)


def sum_by_sequence(values: jax.Array | float, sequence_ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Sums [rows, tokens] values by sequence. Entry i of a row is the sum of that row's sequence i."""
    add_up = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, len(ids)))
    return add_up(jnp.where(mask, values, 0.0), sequence_ids)


def clipped_value_loss(values: jax.Array, old_values: jax.Array, returns: jax.Array, clip: float | None) -> jax.Array:
    """Half the larger squared error of the value, and of the value held within `clip` of its old one."""
    chex.assert_equal_shape([values, old_values, returns])
    error = jnp.square(values - returns)
    if clip is not None:
        clipped = old_values + jnp.clip(values - old_values, -clip, clip)
        error = jnp.maximum(error, jnp.square(clipped - returns))
    return error / 2


def ranking_loss(chosen: jax.Array, rejected: jax.Array, margin: jax.Array, center_coef: float) -> jax.Array:
    """-log sigmoid(chosen - rejected - margin) + center_coef (chosen + rejected)^2 (Eisenstein et al., 2023)."""
    return -jax.nn.log_sigmoid(chosen - rejected - margin) + center_coef * jnp.square(chosen + rejected)


def preference_loss(chosen: jax.Array, rejected: jax.Array, beta: float, kind: str) -> jax.Array:
    """From each completion's log(policy / reference), with h = chosen - rejected.

    dpo: -log sigmoid(beta h) (Rafailov et al., 2023). ipo: (h - 1 / (2 beta))^2 (Azar et al., 2023).
    """
    gap = chosen - rejected
    return jnp.square(gap - 1 / (2 * beta)) if kind == "ipo" else -jax.nn.log_sigmoid(beta * gap)


def simpo_loss(chosen: jax.Array, rejected: jax.Array, beta: float, margin: float) -> jax.Array:
    """From mean log-probabilities: -log sigmoid(beta (chosen - rejected) - margin) (Meng et al., 2024)."""
    return -jax.nn.log_sigmoid(beta * (chosen - rejected) - margin)


def orpo_loss(chosen: jax.Array, rejected: jax.Array, beta: float) -> jax.Array:
    """From mean log-probabilities: -chosen - beta log sigmoid(log(chosen's odds / rejected's)) (Hong et al., 2024)."""

    def log_odds(logprob: jax.Array) -> jax.Array:
        return logprob - jnp.log(-jnp.expm1(jnp.minimum(logprob, _MOST_LOGPROB)))

    return -chosen - beta * jax.nn.log_sigmoid(log_odds(chosen) - log_odds(rejected))


def kto_loss(log_ratio: jax.Array, desirable: jax.Array, reference_point: jax.Array, beta: float) -> jax.Array:
    """1 - sigmoid(beta (log(policy / reference) - z)), with the other sign if undesirable (Ethayarajh et al., 2024)."""
    return jax.nn.sigmoid(jnp.where(desirable, -beta, beta) * (log_ratio - reference_point))

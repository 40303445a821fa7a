"""Estimates of KL(policy || reference) from the policy's own samples, and the controller of its coefficient."""

from typing import Any

import jax
import jax.numpy as jnp

Array = Any  # JAX's in a loss, and NumPy's in the rewards.

_MAX_LOG_RATIO = 20.0


def safe_ratio(log_ratio: jax.Array) -> jax.Array:
    """exp, bounded so that neither it nor its gradient overflows."""
    return jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def kl_estimate(logprobs: Array, reference_logprobs: Array, estimator: str) -> Array:
    """With d = log policy - log reference: k1 = d, k2 = d^2 / 2, and k3 = exp(-d) - 1 + d (Schulman, 2020)."""
    difference = logprobs - reference_logprobs
    xp = difference.__array_namespace__()
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return xp.square(difference) / 2
    difference = xp.maximum(difference, -_MAX_LOG_RATIO)
    return xp.expm1(-difference) + difference


def adapted_coefficient(coefficient: float, kl: float, target: float, share_of_horizon: float) -> float:
    """Ziegler et al. (2019), section 2.2: coefficient x (1 + clip(KL / target - 1, -0.2, 0.2) x samples / horizon)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(share_of_horizon, 1))

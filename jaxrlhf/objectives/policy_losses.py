"""The choices of `policy_loss`. A user's own has the same form: from `LossInputs` to each token's loss.

Below, r is the actor's probability over its old one, and A the advantage.
"""

import jax
import jax.numpy as jnp

from jaxrlhf.objectives.kl import safe_ratio
from jaxrlhf.objectives.loss_inputs import LossInputs


def ppo(inputs: LossInputs, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float | None = None) -> jax.Array:
    """-min(r A, clip(r) A) (Schulman et al., 2017). `dual_clip` caps r where A is negative (Ye et al., 2020)."""
    ratio = _ratio(inputs)
    is_negative = inputs.advantages < 0
    # The minimum clips r only from above where A is positive, and only from below where A is negative.
    ceiling = jnp.where(is_negative, dual_clip or jnp.inf, 1 + clip_high)
    floor = jnp.where(is_negative, 1 - clip_low, 0)
    return -inputs.advantages * jnp.where(ratio > ceiling, ceiling, jnp.where(ratio < floor, floor, ratio))


def cispo(inputs: LossInputs, cap: float = 1.2) -> jax.Array:
    """-min(r, cap) A log p, with no gradient through min(r, cap), so every token has a gradient (MiniMax, 2025)."""
    return -jax.lax.stop_gradient(jnp.minimum(_ratio(inputs), cap)) * inputs.advantages * inputs.logprobs


def sapo(inputs: LossInputs, tau_positive: float = 1.0, tau_negative: float = 1.05) -> jax.Array:
    """-(4 / tau) sigmoid(tau (r - 1)) A: a smooth gate in place of the clip (Gao et al., 2025)."""
    tau = jnp.where(inputs.advantages > 0, tau_positive, tau_negative)
    return -4 / tau * jax.nn.sigmoid(tau * (_ratio(inputs) - 1)) * inputs.advantages


def cross_entropy(inputs: LossInputs) -> jax.Array:
    """-A log p."""
    return -inputs.advantages * inputs.logprobs


def _ratio(inputs: LossInputs) -> jax.Array:
    return safe_ratio(inputs.logprobs - inputs.old_logprobs)

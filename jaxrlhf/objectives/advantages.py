"""From rewards to advantages. Whatever stands where a mask is off, NaN included, has no effect.

After PPO's come the choices of `GRPO.advantage`. A user's own has the form of those that compare a group: it takes
`rewards`, [groups, samples] with NaN where there is no score, or other keywords.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np


def gae(
    rewards: jax.Array, values: jax.Array, mask: jax.Array, is_last: jax.Array, gamma: float, lam: float
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016): A_t = r_t + gamma V_t+1 - V_t + gamma lambda A_t+1.

    All arrays are [rows, tokens]. A row may hold several episodes, each ending where `is_last` is set, with no value
    after it. The mask leaves out the unused slots.
    """
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, values, mask, is_last])
    next_values = jnp.where(is_last, 0, jnp.roll(values, -1, axis=1))
    errors = jnp.where(mask, rewards + gamma * next_values - values, 0)
    return _solve_backwards(errors, jnp.where(mask & ~is_last, gamma * lam, 0.0))


def _solve_backwards(terms: jax.Array, factors: jax.Array) -> jax.Array:
    """x_t = term_t + factor_t x_t+1 along each row, with nothing after its end.

    Each round doubles how far a token has looked ahead. A turn for each token would take a GPU longer than the model.
    """

    def look_further(number: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        terms, factors = state
        later_terms, later_factors = (jnp.roll(x, -(1 << number), axis=1) for x in state)
        return terms + factors * later_terms, factors * later_factors

    start = terms.astype(jnp.float32), factors.astype(jnp.float32).at[:, -1].set(0)
    return jax.lax.fori_loop(0, terms.shape[1].bit_length(), look_further, start)[0]


def whiten(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Shifts and scales to mean 0 and variance 1, over all unmasked entries. In NumPy, as their number varies."""
    whitened = np.zeros(values.shape, np.float32)
    if mask.any():
        known = values[mask].astype(float)
        whitened[mask] = (known - known.mean()) / np.sqrt(known.var() + 1e-8)
    return whitened


@jax.jit
def dr_grpo(rewards: jax.Array) -> jax.Array:
    """r - the group's mean (Liu et al., 2025)."""
    chex.assert_rank(rewards, 2)
    scored = ~jnp.isnan(rewards)
    # Measured from the group's best, equal rewards cancel exactly and leave no rounding error to be scaled up.
    relative = jnp.where(scored, rewards - rewards.max(1, keepdims=True, where=scored, initial=-jnp.inf), 0)
    return jnp.where(scored, relative - relative.sum(1, keepdims=True) / jnp.maximum(_scored(rewards), 1), 0)


@jax.jit
def grpo(rewards: jax.Array) -> jax.Array:
    """(r - the group's mean) / (its sample deviation + 1e-4) (Shao et al., 2024)."""
    centered = dr_grpo(rewards)
    return centered / (jnp.sqrt(jnp.square(centered).sum(1, keepdims=True) / _others(rewards)) + 1e-4)


@jax.jit
def rloo(rewards: jax.Array) -> jax.Array:
    """r - the mean of the group's others (Ahmadian et al., 2024)."""
    return dr_grpo(rewards) * _scored(rewards) / _others(rewards)


def gdpo(rewards: np.ndarray, rewards_by_name: dict[str, np.ndarray], weights: dict[str, Any]) -> np.ndarray:
    """Each reward normalised in its group, then their weighted sum over the batch (Liu et al., 2026).

    Penalties, which are what `rewards` has beyond the weighted sum, are added as they are, less their group's mean.
    A weight is a number, or [groups, 1].
    """
    scored = ~np.isnan(rewards)
    apart = {
        name: np.where(scored, rewards_by_name[name], np.nan) for name, weight in weights.items() if np.any(weight)
    }
    penalties = rewards - sum(weights[name] * np.nan_to_num(values) for name, values in apart.items())
    total = sum(weights[name] * np.asarray(grpo(values)) for name, values in apart.items())
    total = np.where(scored, total + np.asarray(dr_grpo(penalties)), np.nan)
    return np.asarray(grpo(total.reshape(1, -1))).reshape(rewards.shape)


def reinforce_plus_plus(token_rewards: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """From each sample's array: each token's sum of later rewards, whitened over all tokens (Hu, 2025)."""
    return whiten(np.concatenate([np.cumsum(rewards[::-1])[::-1] for rewards in token_rewards]), mask)


def _scored(rewards: jax.Array) -> jax.Array:
    return (~jnp.isnan(rewards)).sum(1, keepdims=True)


def _others(rewards: jax.Array) -> jax.Array:
    return jnp.maximum(_scored(rewards) - 1, 1)

"""From rewards to advantages. Values where a mask is off have no effect, even if they are NaN.

`gae` and `whiten` serve PPO, and the rest are the choices of `GRPO.advantage`. A user's function has the form of
`grpo`: it takes `rewards`, [groups, samples] with NaN where there is no score, or other keywords.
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
    """Solves x_t = term_t + factor_t x_t+1 along each row, with x = 0 after its end.

    Each round doubles how far a token has looked ahead. On a GPU, a loop over tokens would take longer than the model.
    """

    def look_further(number: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        terms, factors = state
        later_terms, later_factors = (jnp.roll(x, -(1 << number), axis=1) for x in state)
        return terms + factors * later_terms, factors * later_factors

    terms = terms.astype(jnp.float32)
    factors = factors.astype(jnp.float32).at[:, -1].set(0)
    solved, _ = jax.lax.fori_loop(0, terms.shape[1].bit_length(), look_further, (terms, factors))
    return solved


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
    deviation = jnp.sqrt(jnp.square(centered).sum(1, keepdims=True) / _others(rewards))
    return centered / (deviation + 1e-4)


@jax.jit
def rloo(rewards: jax.Array) -> jax.Array:
    """r - the mean of the group's others (Ahmadian et al., 2024)."""
    return dr_grpo(rewards) * _scored(rewards) / _others(rewards)


def gdpo(rewards: np.ndarray, rewards_by_name: dict[str, np.ndarray], weights: dict[str, Any]) -> np.ndarray:
    """Normalises each reward in its group, and then their weighted sum over the batch (Liu et al., 2026).

    Penalties are `rewards` minus the weighted sum of `rewards_by_name`. They are centred in their group, and added
    unscaled. A weight is a number, or [groups, 1].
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
    """Each token's return, whitened over all tokens (Hu, 2025). `token_rewards` has an array for each sample."""
    returns = [np.cumsum(rewards[::-1])[::-1] for rewards in token_rewards]
    return whiten(np.concatenate(returns), mask)


def _scored(rewards: jax.Array) -> jax.Array:
    """[groups, 1]: the number of samples that have a score."""
    return (~jnp.isnan(rewards)).sum(1, keepdims=True)


def _others(rewards: jax.Array) -> jax.Array:
    """[groups, 1]: that number minus 1, and at least 1."""
    return jnp.maximum(_scored(rewards) - 1, 1)

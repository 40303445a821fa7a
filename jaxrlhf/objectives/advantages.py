"""From rewards to advantages. Whatever stands where a mask is off, NaN included, has no effect."""

import chex
import jax
import jax.numpy as jnp


def gae(
    rewards: jax.Array, values: jax.Array, mask: jax.Array, is_last: jax.Array, gamma: float, lam: float
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016): A_t = r_t + gamma V_t+1 - V_t + gamma lambda A_t+1.

    All arrays are [rows, tokens]. A row may hold several episodes, each ending where `is_last` is set, with no value
    after it. Masked tokens are stepped over.
    """
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, values, mask, is_last])

    def step_back(later: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, value, real, last = token
        next_advantage, next_value = jnp.where(last, 0, later)
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        return jnp.where(real, jnp.stack([advantage, value]), later), jnp.where(real, advantage, 0)

    start = jnp.zeros((2, len(rewards)))
    return jax.lax.scan(step_back, start, (rewards.T, values.T, mask.T, is_last.T), reverse=True)[1].T


def whiten(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Shifts and scales to mean 0 and variance 1, over all unmasked entries."""
    chex.assert_equal_shape([values, mask])
    count = jnp.maximum(mask.sum(), 1)
    centered = jnp.where(mask, values - jnp.where(mask, values, 0).sum() / count, 0)
    return centered * jax.lax.rsqrt(jnp.square(centered).sum() / count + 1e-8)


def group_advantages(rewards: jax.Array, scored: jax.Array, kind: str) -> jax.Array:
    """Compares each of [groups, samples] rewards with the scored ones of its group.

    grpo: (r - mean) / (sample deviation + 1e-4) (Shao et al., 2024). dr_grpo: r - mean (Liu et al., 2025).
    rloo: r - the mean of the others (Ahmadian et al., 2024).
    """
    chex.assert_rank(rewards, 2)
    count = scored.sum(1, keepdims=True)
    # Measured from the group's best, equal rewards cancel exactly and leave no rounding error to be scaled up.
    relative = jnp.where(scored, rewards - rewards.max(1, keepdims=True, where=scored, initial=-jnp.inf), 0)
    centered = jnp.where(scored, relative - relative.sum(1, keepdims=True) / jnp.maximum(count, 1), 0)
    others = jnp.maximum(count - 1, 1)
    if kind == "grpo":
        return centered / (jnp.sqrt(jnp.square(centered).sum(1, keepdims=True) / others) + 1e-4)
    return centered * count / others if kind == "rloo" else centered


def whitened_returns(rewards: jax.Array, mask: jax.Array) -> jax.Array:
    """REINFORCE++ (Hu, 2025): each token's sum of later rewards, whitened over all [samples, tokens]."""
    return whiten(jax.lax.cumsum(jnp.where(mask, rewards, 0), axis=1, reverse=True), mask)

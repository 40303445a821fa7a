"""An advantage and a policy loss of one's own. The task is to answer in about twelve tokens.

jaxrlhf train --config examples/own_loss.py
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import LossInputs, config, verifiers


def by_rank(rewards: np.ndarray) -> np.ndarray:
    """From -1 for the worst of a group to 1 for its best, so that no outlier decides a step.

    It runs on the host. `rewards` is [groups, samples], and NaN where a sample has no score.
    """
    wins = np.sign(rewards[:, :, None] - rewards[:, None, :])
    others = np.isfinite(rewards).sum(axis=1, keepdims=True) - 1
    return np.nansum(wins, axis=2) / np.maximum(others, 1)


def quadratic_trust_region(inputs: LossInputs) -> jax.Array:
    """Each token's loss: a penalty on the ratio where PPO clips it, so that every token keeps a gradient.

    It is compiled into the update. The minimum is at a ratio of 1.2 for a positive advantage, and 0.8 for a negative.
    """
    ratio = jnp.exp(inputs.logprobs - inputs.old_logprobs)
    return -ratio * inputs.advantages + jnp.abs(inputs.advantages) * (ratio - 1) ** 2 / (2 * 0.2)


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/own_loss",
        steps=10,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(2e-5)),
        data=[{"prompt": f"Tell me about the number {number}."} for number in range(100)],
        rewards=verifiers.Length(12),
        rollout=config.Rollout(prompts_per_step=4, samples_per_prompt=8, max_new_tokens=24),
        advantage=by_rank,
        policy_loss=quadratic_trust_region,
        update_epochs=2,  # In a step's first update the ratio is 1, and a trust region does nothing.
    )

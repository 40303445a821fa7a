"""Configs as earlier releases had them."""

from jaxrlhf import config
from tests.harness import odd_share

OPTIMIZER = config.Optimizer(3e-3, epsilon=1e-2)


def config_of_0_1(steps):
    return config.PPO(
        "run",
        steps=steps,
        actor=config.Model("model", optimizer=OPTIMIZER),
        critic=config.Critic(optimizer=OPTIMIZER, lora=config.LoRA(2)),
        data=[config.Source("prompts.jsonl")],
        rewards=[config.RewardFunction(odd_share)],
        rollout=config.Rollout(4, max_new_tokens=4),
        kl=config.KL(0.1, target=0.01, horizon=20),
        normalize_rewards=True,
        checkpoint=config.Checkpoint(keep=1),
    )

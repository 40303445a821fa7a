"""PPO on GSM8K's maths problems. It needs an accelerator.

Not run: the settings are a starting point. verl publishes 56.7% for this model with PPO.
`eval/reward/strict` and `eval/reward/lenient` are the accuracies on the test set.
"""

from jaxrlhf import config
from jaxrlhf.verifiers import FinalAnswer

SYSTEM = 'Work through the problem step by step. End with a line that has "####" and then the answer as a number.'


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="runs/gsm8k_ppo",
        steps=435,  # 15 passes over the 7,473 problems.
        actor=config.Model("Qwen/Qwen2.5-0.5B-Instruct", optimizer=config.Optimizer(1e-6)),
        critic=config.Critic(optimizer=config.Optimizer(1e-5)),
        data=[config.Source("openai/gsm8k", name="main", system_prompt=SYSTEM)],
        eval_data=[config.Source("openai/gsm8k", name="main", split="test", system_prompt=SYSTEM)],
        eval_every=29,
        eval_greedy=True,
        rewards=[
            config.RewardFunction(FinalAnswer(), name="strict"),  # The answer must be marked.
            config.RewardFunction(FinalAnswer(strict=False), name="lenient", weight=0),  # Only logged.
        ],
        rollout=config.Rollout(prompts_per_step=256, max_prompt_tokens=384, max_new_tokens=512),
        minibatches=4,
        gae_lambda=1.0,  # The only reward comes at the end of a long completion.
        kl=config.KL(coef=0.001),
        checkpoint=config.Checkpoint(every=29),
    )

"""GRPO with LoRA on GSM8K's maths problems. It needs an accelerator.

Not run: the settings are a starting point. verl publishes 54.3% for this model with GRPO and LoRA.
`eval/reward/strict` and `eval/reward/lenient` are the accuracies on the test set.
"""

from jaxrlhf import config
from jaxrlhf.verifiers import FinalAnswer

SYSTEM = 'Work through the problem step by step. End with a line that has "####" and then the answer as a number.'


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/gsm8k_grpo",
        steps=400,
        actor=config.Model(
            "Qwen/Qwen2.5-0.5B-Instruct", lora=config.LoRA(32, alpha=32), optimizer=config.Optimizer(3e-5)
        ),
        data=[config.Source("openai/gsm8k", name="main", system_prompt=SYSTEM)],
        eval_data=[config.Source("openai/gsm8k", name="main", split="test", system_prompt=SYSTEM)],
        eval_every=25,
        eval_greedy=True,
        rewards=[
            config.RewardFunction(FinalAnswer(), name="strict"),  # The answer must be marked.
            config.RewardFunction(FinalAnswer(strict=False), name="lenient", weight=0),  # Only logged.
        ],
        rollout=config.Rollout(prompts_per_step=64, samples_per_prompt=8, max_prompt_tokens=384, max_new_tokens=512),
        kl=config.KL(coef=0.001),
        checkpoint=config.Checkpoint(every=25),
    )

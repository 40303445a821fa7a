"""GRPO on a hybrid, Qwen3.5-9B, with all of its text model trained.

Not run: it has only been compiled, and the settings are a starting point. The export keeps the vision tower.
Check that it fits: `jaxrlhf plan --config qwen3_5 --topology h100-8`.
"""

from jaxrlhf import config
from jaxrlhf.verifiers import FinalAnswer

SYSTEM = 'Work through the problem step by step. End with a line that has "####" and then the answer as a number.'


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/qwen3_5",
        steps=200,
        actor=config.Model("Qwen/Qwen3.5-9B", optimizer=config.Optimizer(1e-6)),
        data=[config.Source("openai/gsm8k", name="main", system_prompt=SYSTEM)],
        rewards=[FinalAnswer()],
        rollout=config.Rollout(prompts_per_step=64, samples_per_prompt=8, max_prompt_tokens=512, max_new_tokens=2048),
        kl=config.KL(0.0),
    )

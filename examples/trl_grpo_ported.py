"""trl_grpo.py in jaxrlhf. The rows and the reward functions are unchanged.

python examples/trl_grpo_ported.py
"""

import re

from datasets import Dataset

import jaxrlhf
from jaxrlhf import config

ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
    for a in range(10, 30)
    for b in range(10, 30)
]


def ends_with_the_total(completions: list[list[dict[str, str]]], total: list[int], **_: object) -> list[float]:
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, total, strict=True)]


def is_short(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(ids) / 24 for ids in completion_ids]


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/sums",
        steps=20,
        # TRL's schedule is linear by default, and ours constant.
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(1e-5, schedule="linear")),
        data=Dataset.from_list(ROWS),
        rewards=[ends_with_the_total, config.RewardFunction(is_short, weight=0.1)],
        # TRL counts completions on one device: 8 x 4 accumulated, in groups of 8, are 4 prompts.
        rollout=config.Rollout(prompts_per_step=4, samples_per_prompt=8, max_new_tokens=24),
        # TRL's use_bias_correction_kl is on by default.
        kl=config.KL(coef=0.02, unbiased=True),
    )


if __name__ == "__main__":
    print(jaxrlhf.run(get_config()))  # The folder of the trained model.

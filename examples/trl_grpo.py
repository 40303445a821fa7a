"""A GRPO script for TRL. trl_grpo_ported.py is the same run in jaxrlhf.

python examples/trl_grpo.py
"""

import re

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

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


def get_trainer(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> GRPOTrainer:
    arguments = GRPOConfig(
        output_dir="runs/sums_trl",
        max_steps=20,
        learning_rate=1e-5,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        num_generations=8,
        max_completion_length=24,
        beta=0.02,
        reward_weights=[1.0, 0.1],
        bf16=torch.cuda.is_available(),
    )
    return GRPOTrainer(model, [ends_with_the_total, is_short], arguments, Dataset.from_list(ROWS))


if __name__ == "__main__":
    trainer = get_trainer()
    trainer.train()
    trainer.save_model()

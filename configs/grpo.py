"""The GRPO quick start: a small chat model learns to name the last word of a list, checked by a plain function.

The held-out lists are made of words that training never shows.
"""

import re

from jaxrlhf import config

SYSTEM = "Be brief."


def names_only_the_answer(completions: list[str], answer: list[str], others: list[list[str]]) -> list[float]:
    """`answer` and `others` are columns of the data."""
    said = [set(re.findall(r"[a-z]+", completion.lower())) for completion in completions]
    rows = zip(said, answer, others, strict=True)
    return [float(right in words and words.isdisjoint(wrong)) for words, right, wrong in rows]


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/grpo",
        steps=12,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(learning_rate=2e-5)),
        data=[config.Source("data/last_word.jsonl", system_prompt=SYSTEM)],
        eval_data=[config.Source("data/last_word_held_out.jsonl", system_prompt=SYSTEM)],
        rewards=[config.RewardFunction(names_only_the_answer)],
        # Each completion is judged against the other seven of the same prompt.
        rollout=config.Rollout(prompts_per_step=6, samples_per_prompt=8, max_prompt_tokens=64, max_new_tokens=10),
        advantage="grpo",  # Or "dr_grpo", "rloo", "reinforce++", "gdpo", or a function of your own.
        kl=config.KL(coef=0.02),
    )

"""Distillation with a reward: a student learns its teacher's distribution, and to keep its answers short.

jaxrlhf train --config examples/distillation.py
"""

from jaxrlhf import config

THINGS = ["an owl", "a violin", "a glacier", "a lighthouse", "a comet", "an oak", "a bridge", "a compass", "a bee"]
QUESTIONS = ["What is {}?", "Describe {}.", "Tell me a fact about {}.", "Explain {} to a child."]


def rows(things: list[str]) -> list[dict[str, str]]:
    return [{"prompt": question.format(thing)} for thing in things for question in QUESTIONS]


def is_short(completion_ids: list[list[int]]) -> list[float]:
    return [-len(ids) / 48 for ids in completion_ids]


def get_config() -> config.Distill:
    return config.Distill(
        run_dir="runs/distillation",
        steps=10,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(3e-5)),
        # It reads the student's ids, so it needs the same vocabulary.
        teacher=config.Model("HuggingFaceTB/SmolLM2-360M-Instruct"),
        # Prompts are enough: the student writes the completions, and the teacher judges each token of them.
        data=rows(THINGS[2:]),
        eval_data=rows(THINGS[:2]),
        rollout=config.Rollout(prompts_per_step=8, max_new_tokens=48),
        # Without rewards, only the teacher teaches. Advantages are whitened, so teacher_weight sets the balance.
        rewards=is_short,
        teacher_weight=2.0,
    )

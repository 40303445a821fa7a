"""Rejection-sampling fine-tuning: draw several answers, and train on the best. A small model learns to count on.

python examples/rejection_sampling.py
"""

import re

import numpy as np

import jaxrlhf
from jaxrlhf import config

PROMPTS, SAMPLES = 8, 16
HELD_OUT = range(0, 100, 5)  # The first numbers of the prompts that are never trained on.
TRAINED_ON = [start for start in range(100) if start not in HELD_OUT]


def make_row(start: int) -> dict[str, object]:
    return {"prompt": f"Count: {start}, {start + 1}, {start + 2},", "answer": start + 3}


def error(episode: jaxrlhf.Episode) -> float:
    number = re.fullmatch(r" ([0-9]+)", episode.completion)
    return abs(int(number[1]) - episode.columns["answer"]) if number else np.inf


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample([make_row(start) for start in HELD_OUT], samples=SAMPLES, max_new_tokens=1)
    return {"eval/reward": np.mean([error(episode) == 0 for episode in episodes])}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    starts = np.random.default_rng(policy.step).choice(TRAINED_ON, PROMPTS, replace=False).tolist()
    episodes = policy.sample([make_row(start) for start in starts], samples=SAMPLES, max_new_tokens=1)
    groups = [episodes[first : first + SAMPLES] for first in range(0, len(episodes), SAMPLES)]
    best = [min(group, key=error) for group in groups]
    metrics = policy.forward_backward(best, loss="cross_entropy")
    return metrics | policy.optim_step() | {"reward/mean": np.mean([error(episode) == 0 for episode in episodes])}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/rejection_sampling", steps: int = 40) -> None:
    policy = jaxrlhf.Policy(config.Model(model, optimizer=config.Optimizer(5e-5)), run_dir, max_tokens=128)
    if policy.step == 0:
        policy.log(evaluate(policy))
    while policy.step < steps:
        policy.log(train_step(policy))
        if policy.step % 20 == 0:
            policy.save()
    policy.log(evaluate(policy))
    print(f"The model is in {policy.export()}")


if __name__ == "__main__":
    main()

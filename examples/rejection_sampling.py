"""Rejection-sampling fine-tuning: draw several answers, and train on the best. The task is to repeat three words.

python examples/rejection_sampling.py
"""

import difflib

import numpy as np

import jaxrlhf
from jaxrlhf import config

PROMPTS, SAMPLES = 8, 8
WORDS = ["cat", "dog", "bird", "fish", "tree", "house", "car", "book", "water", "fire", "stone", "road", "king", "ship"]
HELD_OUT_WORDS = ["door", "moon", "milk", "horse", "rain", "gold", "hand", "bread"]


def make_rows(words: list[str], count: int, seed: int) -> list[dict[str, str]]:
    random = np.random.default_rng(seed)
    texts = [" ".join(random.choice(words, 3, replace=False)) for _ in range(count)]
    return [{"prompt": f"Words: {text}. Again:", "answer": text} for text in texts]


def score(episode: jaxrlhf.Episode) -> float:
    """From 0 to 1: how much of the answer it has, in the right order."""
    return difflib.SequenceMatcher(None, episode.completion.split(), episode.columns["answer"].split()).ratio()


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample(make_rows(HELD_OUT_WORDS, 32, seed=0), samples=SAMPLES, max_new_tokens=3)
    return {"eval/reward": np.mean([score(episode) for episode in episodes])}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample(make_rows(WORDS, PROMPTS, seed=policy.step), samples=SAMPLES, max_new_tokens=3)
    groups = [episodes[first : first + SAMPLES] for first in range(0, len(episodes), SAMPLES)]
    best = [max(group, key=score) for group in groups]
    metrics = policy.forward_backward(best, loss="cross_entropy")
    return metrics | policy.optim_step() | {"reward/mean": np.mean([score(episode) for episode in episodes])}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/rejection_sampling", steps: int = 30) -> None:
    policy = jaxrlhf.Policy(config.Model(model, optimizer=config.Optimizer(5e-5)), run_dir, max_tokens=128)
    if policy.step == 0:
        policy.log(evaluate(policy))
    while policy.step < steps:
        policy.log(train_step(policy))
        if policy.step % 10 == 0:
            policy.save()
    policy.log(evaluate(policy))
    print(f"The model is in {policy.export()}")


if __name__ == "__main__":
    main()

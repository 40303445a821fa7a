"""GRPO (Shao et al., 2024) as a loop of one's own. A small model learns to name the first word of a list.

python examples/grpo_by_hand.py
"""

import numpy as np

import jaxrlhf
from jaxrlhf import config

PROMPTS, SAMPLES = 8, 8
WORDS = ["cat", "dog", "bird", "fish", "tree", "house", "car", "book", "water", "fire", "stone", "road", "king", "ship"]
HELD_OUT_WORDS = ["door", "moon", "milk", "horse", "rain", "gold", "hand", "bread"]


def make_rows(words: list[str], count: int, seed: int) -> list[dict[str, str]]:
    random = np.random.default_rng(seed)
    lists = [random.choice(words, 3, replace=False).tolist() for _ in range(count)]
    return [{"prompt": f"Words: {', '.join(each)}. Again:", "answer": each[0]} for each in lists]


def grade(episode: jaxrlhf.Episode) -> float:
    return float(episode.completion.strip() == episode.columns["answer"])


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample(make_rows(HELD_OUT_WORDS, 64, seed=0), samples=4, max_new_tokens=1)
    return {"eval/reward": np.mean([grade(episode) for episode in episodes])}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    rows = make_rows(WORDS, PROMPTS, seed=policy.step)  # A second start then draws what the first would have.
    episodes = policy.sample(rows, samples=SAMPLES, max_new_tokens=1)
    rewards = np.reshape([grade(episode) for episode in episodes], (-1, SAMPLES))
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)
    metrics = policy.forward_backward(episodes, advantages.ravel())
    return metrics | policy.optim_step() | {"reward/mean": rewards.mean()}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/grpo_by_hand", steps: int = 20) -> None:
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

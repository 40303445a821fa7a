"""Credit for each turn: a turn's advantage comes from its own reward and the later ones. The task is to echo.

python examples/per_turn_rewards.py
"""

import random

import numpy as np

import jaxrlhf
from jaxrlhf import Step, config

PROMPTS, SAMPLES, TURNS = 4, 8, 3
DISCOUNT = 0.3
WORDS = ["yes", "no", "I", "you", "the", "it"]


class Echo:
    """It says a word, and rewards a turn that says it back."""

    def reset(self, seed: int) -> str:
        self.random = random.Random(seed)  # A prompt's samples get one seed, and so the same words.
        return self.next_word()

    def step(self, message: dict[str, str]) -> Step:
        reward = float(message["content"].strip().lower() == self.word.lower())
        return Step(self.next_word(), reward)

    def next_word(self) -> str:
        self.word = self.random.choice(WORDS)
        return self.word


def play(policy: jaxrlhf.Policy, prompts: int, samples: int) -> list[jaxrlhf.Episode]:
    return policy.sample(["Say it back."] * prompts, samples, max_new_tokens=1, environment=Echo, max_turns=TURNS)


def along_tokens(episode: jaxrlhf.Episode, of_turns: np.ndarray) -> np.ndarray:
    """Each turn's value at its own tokens. The environment's tokens stand between them, and have no loss."""
    values = np.zeros(len(episode.completion_ids))
    values[np.flatnonzero(episode.completion_mask)] = np.repeat(of_turns, episode.turn_lengths)
    return values


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    return {"eval/reward": np.mean([episode.reward for episode in play(policy, prompts=64, samples=2)])}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = play(policy, PROMPTS, SAMPLES)
    returns = np.reshape([episode.turn_rewards for episode in episodes], (PROMPTS, SAMPLES, TURNS))
    for turn in reversed(range(TURNS - 1)):
        returns[:, :, turn] += DISCOUNT * returns[:, :, turn + 1]
    of_turns = (returns - returns.mean(axis=1, keepdims=True)).reshape(-1, TURNS)
    advantages = [along_tokens(episode, own) for episode, own in zip(episodes, of_turns, strict=True)]
    metrics = policy.forward_backward(episodes, advantages)
    return metrics | policy.optim_step() | {"reward/mean": np.mean([episode.reward for episode in episodes])}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/per_turn_rewards", steps: int = 30) -> None:
    policy = jaxrlhf.Policy(config.Model(model, optimizer=config.Optimizer(1e-4)), run_dir, max_tokens=128)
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

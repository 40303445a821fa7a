"""Online DPO (Guo et al., 2024): a judge picks one of two fresh samples. This judge prefers text without an "e".

python examples/online_dpo.py
"""

import numpy as np

import jaxrlhf
from jaxrlhf import config

BETA, NEW_TOKENS = 0.1, 8
PROMPTS = [f"{who} {verb}" for who in ("I", "You", "A man", "My dog") for verb in ("saw", "was", "had", "said")]
HELD_OUT = [f"{who} {verb}" for who in ("We", "A girl", "This cat", "Tom") for verb in ("found", "is", "took", "got")]


def score(episode: jaxrlhf.Episode) -> float:
    """The share of its words that have no "e"."""
    words = [word for word in episode.completion.lower().split() if word.isalpha()]
    return sum("e" not in word for word in words) / max(len(words), 1)


def log_ratios(policy: jaxrlhf.Policy, episodes: list[jaxrlhf.Episode]) -> np.ndarray:
    """Of each whole completion, between the model as it is and as it started."""
    pairs = zip(policy.logprobs(episodes), policy.logprobs(episodes, initial=True), strict=True)
    return np.array([now.sum() - initial.sum() for now, initial in pairs])


def evaluate(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample(HELD_OUT, samples=8, max_new_tokens=NEW_TOKENS)
    scores = [score(episode) for episode in episodes]
    return {"eval/reward": np.mean(scores), "eval/kl": log_ratios(policy, episodes).mean()}


def train_step(policy: jaxrlhf.Policy) -> dict[str, float]:
    episodes = policy.sample(PROMPTS, samples=2, max_new_tokens=NEW_TOKENS)
    scores = np.reshape([score(episode) for episode in episodes], (-1, 2))
    sides = np.sign(scores - scores[:, ::-1])  # 1 for the chosen, -1 for the rejected, and 0 in a tie.
    margins = BETA * (sides * log_ratios(policy, episodes).reshape(-1, 2)).sum(axis=1, keepdims=True)
    # The loss is the mean of -log(sigmoid(margin)). These are its negative gradients by the log-probabilities.
    advantages = BETA * sides / (1 + np.exp(margins)) / len(PROMPTS)
    policy.forward_backward(episodes, advantages.ravel(), loss="cross_entropy", average="sum")
    return policy.optim_step() | {"loss": np.logaddexp(0, -margins).mean(), "reward/mean": scores.mean()}


def main(model: str = "EleutherAI/pythia-14m", run_dir: str = "runs/online_dpo", steps: int = 15) -> None:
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

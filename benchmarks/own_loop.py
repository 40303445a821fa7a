"""The time of a GRPO step through `jaxrlhf.Policy`, against the stage's.

python benchmarks/own_loop.py [MODEL] [STEPS]

The two take turns in one process, with the same prompts and sizes. The first two steps of each are left out. The
reward differs within every group, so neither skips any.
"""

import sys
import tempfile
import time

import numpy as np

import jaxrlhf
from jaxrlhf import config

PROMPTS = [f"Here is what happened on day {day} of the journey:" for day in range(8)]
SAMPLES, NEW_TOKENS, MAX_TOKENS = 8, 32, 256
WARM_UP = 2
DETAILS = ("time/generate", "time/actor", "perf/batch_fill", "completion/length")


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def step_by_hand(policy: jaxrlhf.Policy) -> dict[str, float]:
    start = time.perf_counter()
    episodes = policy.sample(PROMPTS, samples=SAMPLES, max_new_tokens=NEW_TOKENS)
    rewards = np.reshape(reward([episode.completion_ids for episode in episodes]), (-1, SAMPLES))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    policy.forward_backward(episodes, advantages.ravel())
    metrics = policy.optim_step()
    policy.log(metrics)
    length = np.mean([len(episode.completion_ids) for episode in episodes])
    return metrics | {"time/step": time.perf_counter() - start, "completion/length": length}


def main(model: str = "EleutherAI/pythia-14m", steps: str = "7") -> None:
    by_hand: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as scratch:
        policy = jaxrlhf.Policy(model, f"{scratch}/by_hand", max_tokens=MAX_TOKENS)
        stage = config.GRPO(
            f"{scratch}/stage",
            actor=model,
            data=[{"prompt": prompt} for prompt in PROMPTS],
            rewards=reward,
            rollout=config.Rollout(len(PROMPTS), samples_per_prompt=SAMPLES, max_new_tokens=NEW_TOKENS),
            kl=config.KL(0),
            steps=int(steps),
        )
        jaxrlhf.run(stage, callbacks=[lambda step: by_hand.append(step_by_hand(policy))])
        of_stage = jaxrlhf.read_metrics(stage.run_dir)
        policy.close()
    medians = []
    for name, lines in (("The stage", of_stage[WARM_UP:]), ("Policy", by_hand[WARM_UP:])):
        seconds = [line["time/step"] for line in lines]
        medians.append(np.median(seconds))
        details = ", ".join(f"{metric} {np.median([line[metric] for line in lines]):.2f}" for metric in DETAILS)
        print(f"{name}: {medians[-1]:.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f}); {details}")
    print(f"Policy takes {medians[1] / medians[0]:.3f} times as long.")


if __name__ == "__main__":
    main(*sys.argv[1:])

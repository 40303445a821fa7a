"""The time of a GRPO step through `jaxrlhf.Policy`, against the stage's.

The two take turns in one process, with the same prompts and sizes. The first two steps of each are left out. The
reward differs within every group, so neither skips any.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import jaxrlhf
from benchmarks.common import Figures
from jaxrlhf import config

PROMPTS = [f"Here is what happened on day {day} of the journey:" for day in range(8)]
MODEL = "EleutherAI/pythia-14m"
SAMPLES = 8
NEW_TOKENS = 32
MAX_TOKENS = 256
STEPS = 7
WARM_UP = 2


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def step_by_hand(policy: jaxrlhf.Policy) -> float:
    """Takes a step, and returns its seconds."""
    start = time.perf_counter()
    episodes = policy.sample(PROMPTS, samples=SAMPLES, max_new_tokens=NEW_TOKENS)
    rewards = np.reshape(reward([episode.completion_ids for episode in episodes]), (-1, SAMPLES))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    policy.forward_backward(episodes, advantages.ravel())
    policy.log(policy.optim_step())
    return time.perf_counter() - start


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    by_hand: list[float] = []
    policy = jaxrlhf.Policy(MODEL, str(folder / "by_hand"), max_tokens=MAX_TOKENS)
    stage = config.GRPO(
        str(folder / "stage"),
        actor=MODEL,
        data=[{"prompt": prompt} for prompt in PROMPTS],
        rewards=reward,
        rollout=config.Rollout(len(PROMPTS), samples_per_prompt=SAMPLES, max_new_tokens=NEW_TOKENS),
        kl=config.KL(0),
        steps=STEPS,
    )
    jaxrlhf.run(stage, callbacks=[lambda step: by_hand.append(step_by_hand(policy))])
    policy.close()
    of_stage = [line["time/step"] for line in jaxrlhf.read_metrics(stage.run_dir)]
    return {"policy_seconds": np.median(by_hand[WARM_UP:]), "stage_seconds": np.median(of_stage[WARM_UP:])}

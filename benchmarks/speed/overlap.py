"""Episodes trained per hour where a tool's time is long-tailed, with `extra_prompts` and without.

Each episode has two turns on the GRPO quick start's model. Between them its environment sleeps for a time that is
exponentially distributed, with the time of an update as its mean. The n-th episode sleeps as long in every run.
"""

import argparse
import dataclasses
import itertools
import random
import statistics
import time
from pathlib import Path

from benchmarks.common import Figures
from benchmarks.stepping import started
from jaxrlhf import Step, config
from jaxrlhf.config.loading import load_config
from jaxrlhf.training.running import on_devices

PROMPTS = 4
SAMPLES = 4
WARM_UP_STEPS = 3  # The window of extra prompts fills during these.
TIMED_STEPS = 9


class Sleeper:
    mean_sleep = 0.0
    numbers = itertools.count()

    def reset(self) -> None:
        self.random = random.Random(next(self.numbers))
        self.has_slept = False

    def step(self, message: dict[str, str]) -> Step:
        if self.has_slept:
            return Step(None, self.random.random(), done=True)  # No group is flat, so every update is whole.
        time.sleep(self.mean_sleep * self.random.expovariate(1))
        self.has_slept = True
        return Step("Are you sure?")


def step_means(extra_prompts: int, steps: int) -> dict[str, float]:
    """Means over the steps after the warm-up."""
    Sleeper.numbers = itertools.count()
    sizes = {"max_prompt_tokens": 64, "max_new_tokens": 10, "max_episode_tokens": 48}
    rollout = config.Rollout(
        PROMPTS, samples_per_prompt=SAMPLES, environment=Sleeper, extra_prompts=extra_prompts, **sizes
    )
    shipped = load_config("grpo")
    actor = config.Model(shipped.actor.path)
    settings = dataclasses.replace(shipped, actor=actor, rollout=rollout, rewards=[], eval_data=[], kl=config.KL(0))
    lines = []
    with on_devices(settings) as context, started(settings, context) as trainer:
        for step in range(1, WARM_UP_STEPS + steps + 1):
            context.meter.reset()
            start = time.perf_counter()
            metrics = trainer.step(step).metrics
            lines.append(metrics | {"step": time.perf_counter() - start, "update": context.meter.seconds["actor"]})
    names = ("step", "update", "perf/trainer_idle", "perf/sampler_idle", "sampler/staleness")
    means = {name: statistics.fmean(line.get(name, 0) for line in lines[WARM_UP_STEPS:]) for name in names}
    return means | {"episodes_per_hour": 3600 * PROMPTS * SAMPLES / means["step"]}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    alone = step_means(0, steps=2)
    Sleeper.mean_sleep = alone["update"]
    runs = {str(extra): step_means(extra, TIMED_STEPS) for extra in (0, PROMPTS, 2 * PROMPTS)}
    return {"without_sleep": alone, "by_extra_prompts": runs}

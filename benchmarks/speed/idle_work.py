"""Times what work that changes nothing still costs. In each pair, the two runs take their steps in turn.

limit: GRPO on a tiny model, with the same completions of 16 tokens on average under limits of 256 and 4,096.
flat: the update of GRPO on 135M weights without KL, with every group's rewards different and with half of them flat.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import models
from benchmarks.common import Figures
from benchmarks.comparison.workloads import SMALL, TINY
from jaxrlhf import config
from jaxrlhf.runtime.allocator import keep_freed_memory
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models

CASES = ["limit", "flat"]
_GROUP = 8


def grpo(shape: models.Shape, folder: Path, flat_groups: int, kl: float, **rollout: object) -> config.GRPO:
    def reward(completions: list[str]) -> list[float]:
        return [float(index % 2 and index // _GROUP >= flat_groups) for index in range(len(completions))]

    return config.GRPO(
        "unused",
        actor=models.random_model(shape, folder),
        data=models.random_prompts(shape, 64, folder),
        rewards=reward,
        kl=config.KL(kl),
        rollout=config.Rollout(4, samples_per_prompt=_GROUP, **rollout),
    )


def paired(pair: list[config.GRPO], phase: str | None, warmup: int, steps: int) -> list[float]:
    """Each run's median seconds in that phase, or in the whole step."""

    def start(settings: config.GRPO) -> Callable[[int], float]:
        context = Context.on_devices()
        trainer = make_trainer(settings, context)
        load_models(trainer, settings.seed, {})

        def timed(step: int) -> float:
            context.meter.reset()
            began = time.perf_counter()
            trainer.step(step)
            return context.meter.seconds[phase] if phase else time.perf_counter() - began

        return timed

    runs = [start(settings) for settings in pair]
    times = [[run(step) for run in runs] for step in range(1, warmup + steps + 1)]
    return [statistics.median(own) for own in zip(*times[warmup:], strict=True)]


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    keep_freed_memory()
    if case == "limit":
        stop_ids = list(range(TINY.vocabulary // 16))
        pair = [grpo(TINY, folder, 0, 0.04, max_new_tokens=limit, stop_token_ids=stop_ids) for limit in (256, 4096)]
        low, high = paired(pair, None, warmup=10, steps=40)
        return {"low_seconds": low, "high_seconds": high}
    pair = [grpo(SMALL, folder, flat, 0, max_new_tokens=48, stop_token_ids=[]) for flat in (0, 2)]
    whole, half = paired(pair, "actor", warmup=1, steps=2)
    return {"whole_seconds": whole, "half_seconds": half}

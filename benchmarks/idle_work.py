"""Times what work that changes nothing still costs. In each pair, the two runs take their steps in turn.

python -m benchmarks.idle_work [limit] [flat]

limit: GRPO on a tiny model, with the same completions of 16 tokens on average under limits of 256 and 4,096.
flat: the update of GRPO on 135M weights without KL, with every group's rewards different and with half of them flat.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed import models
from benchmarks.speed.workloads import SMALL, TINY
from jaxrlhf import config
from jaxrlhf.runtime.allocator import keep_freed_memory
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models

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


def main(names: list[str]) -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        if "limit" in names:
            stop_ids = list(range(TINY.vocabulary // 16))
            pair = [grpo(TINY, Path(scratch), 0, 0.04, max_new_tokens=n, stop_token_ids=stop_ids) for n in (256, 4096)]
            low, high = paired(pair, None, 10, 40)
            print(f"A step takes {low:.3f} s under 256 and {high:.3f} s under 4,096: {high / low:.2f} times as long.")
        if "flat" in names:
            pair = [grpo(SMALL, Path(scratch), flat, 0, max_new_tokens=48, stop_token_ids=[]) for flat in (0, 2)]
            whole, half = paired(pair, "actor", 1, 2)
            print(f"The update takes {whole:.1f} s, and {half:.1f} s with half the groups flat: {half / whole:.2f}.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["limit", "flat"])

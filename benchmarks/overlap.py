"""Episodes trained per hour where a tool's time is long-tailed, with `extra_prompts` and without.

python -m benchmarks.overlap

Each episode has two turns on the GRPO quick start's model. Between them its environment sleeps for a time that is
exponentially distributed, with the time of an update as its mean. The n-th episode sleeps as long in every run.
"""

import dataclasses
import itertools
import random
import statistics
import time

from jaxrlhf import Step, config
from jaxrlhf.config.loading import load_config
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models
from jaxrlhf.training.running import on_devices

PROMPTS, SAMPLES = 4, 4
WARM_UP, TIMED = 3, 9  # In steps. The window of extra prompts fills during the first.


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


def measure(extra_prompts: int, steps: int) -> dict[str, float]:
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
    with on_devices(settings) as context:
        trainer = make_trainer(settings, context)
        load_models(trainer, settings.seed, {})
        with trainer.running():
            for step in range(1, WARM_UP + steps + 1):
                context.meter.reset()
                start = time.perf_counter()
                metrics = trainer.step(step).metrics
                lines.append(metrics | {"step": time.perf_counter() - start, "update": context.meter.seconds["actor"]})
    names = ("step", "update", "perf/trainer_idle", "perf/sampler_idle", "sampler/staleness")
    return {name: statistics.mean(line.get(name, 0) for line in lines[WARM_UP:]) for name in names}


def main() -> None:
    alone = measure(0, steps=2)
    Sleeper.mean_sleep = alone["update"]
    print(f"Without sleep a step takes {alone['step']:.1f} s, and its update {alone['update']:.1f} s.", flush=True)
    for extra_prompts in (0, PROMPTS, 2 * PROMPTS):
        found = measure(extra_prompts, TIMED)
        figures = ", ".join(f"{name} {value:.2f}" for name, value in found.items())
        print(f"{extra_prompts} extra prompts: {3600 * PROMPTS * SAMPLES / found['step']:,.0f} an hour; {figures}")


if __name__ == "__main__":
    main()

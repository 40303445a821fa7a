"""Whether `extra_prompts` learns as well as waiting does: a quick start with three seeds, both ways.

python benchmarks/extra_prompts.py grpo|agent [OVERRIDE ...]
"""

import dataclasses
import statistics
import sys

from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models
from jaxrlhf.training.running import on_devices


def learned(settings: config.Online) -> str:
    with on_devices(settings) as context:
        trainer = make_trainer(settings, context)
        load_models(trainer, settings.seed, {})
        with trainer.running():
            steps = [trainer.step(step).metrics for step in range(1, trainer.steps + 1)]
            held_out = trainer.evaluate(trainer.steps).metrics
    age = statistics.mean(metrics.get("sampler/staleness", 0) for metrics in steps)
    kl = f" at KL {held_out['kl']:.2f}" if "kl" in held_out else ""
    return f"held-out reward {held_out['reward']:.3f}{kl}, mean age {age:.2f}"


def main(name: str, *overrides: str) -> None:
    shipped = load_config(name, overrides)
    for seed in range(3):
        for extra in (shipped.rollout.prompts_per_step, 0):
            rollout = dataclasses.replace(shipped.rollout, extra_prompts=extra)
            result = learned(dataclasses.replace(shipped, seed=seed, rollout=rollout))
            print(f"Seed {seed}, {extra} extra prompts: {result}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

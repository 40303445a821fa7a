"""Whether `extra_prompts` learns as well as waiting does: the agent quick start, both ways. A case is a seed."""

import argparse
import dataclasses
import statistics
from pathlib import Path

from benchmarks.common import Figures, add_changes, overrides
from benchmarks.stepping import started
from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.training.running import on_devices

CASES = ["0", "1", "2"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_changes(parser)


def learned(settings: config.Online, extra_prompts: int) -> Figures:
    settings = dataclasses.replace(settings, rollout=dataclasses.replace(settings.rollout, extra_prompts=extra_prompts))
    with on_devices(settings) as context, started(settings, context) as trainer:
        steps = [trainer.step(step).metrics for step in range(1, trainer.steps + 1)]
        held_out = trainer.evaluate(trainer.steps).metrics
    age = statistics.fmean(metrics.get("sampler/staleness", 0) for metrics in steps)
    return {"reward": float(held_out["reward"]), "mean_age": age}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    settings = load_config("agent", overrides([f"seed={case}", *options.set]))
    return {"without": learned(settings, 0), "with": learned(settings, settings.rollout.prompts_per_step)}

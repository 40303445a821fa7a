"""Counts the work that is done in vain, from the host's real scheduling and packing for absent TPUs.

A case is NAME, or NAME:EXTRA_PROMPTS. Lengths are log-normal around 30% of their limits.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.common import Figures
from benchmarks.counted.plans import write_model
from jaxrlhf import config
from jaxrlhf.algorithms.online import OnlineTrainer, batch_shape
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.commands.planning.machines import Machine
from jaxrlhf.commands.planning.rehearsal import rehearse
from jaxrlhf.commands.planning.stand_ins import quietly, with_stand_ins
from jaxrlhf.config.loading import load_config
from jaxrlhf.engines.jax.usage import Usage
from jaxrlhf.kernels.attention.choice import keys_visited
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import CPU, TPU, Platform
from jaxrlhf.training.loop import make_trainer

CASES = ["a", "a:64", "a:128", "b", "c", "short"]
MACHINES = {"a": Machine("v6e", 8), "b": Machine("v5e", 64), "c": Machine("v6e", 8)}


def stage(name: str, folder: Path, extra_prompts: int = 0) -> config.Online:
    """(a) Qwen2.5-1.5B in GRPO, (b) `ppo_llama2_7b`, (c) as (a) with 16,384 new tokens."""
    model = write_model("7B" if name == "b" else "1.5B", folder / "actor")
    if name == "b":
        judge = write_model("7B", folder / "reward")
        paths = {"actor": model, "critic": judge, "rewards[0]": judge}
        return load_config("ppo_llama2_7b", [f"--config.{role}.path={path}" for role, path in paths.items()])
    rollout = config.Rollout(64, samples_per_prompt=8, max_new_tokens=1024 if name == "a" else 16_384)
    rollout = dataclasses.replace(rollout, extra_prompts=extra_prompts) if extra_prompts else rollout
    return config.GRPO("unused", actor=str(model), data="unused", rewards=len, rollout=rollout)


def rehearsed(name: str, extra_prompts: int = 0) -> dict[str, float]:
    machine = MACHINES[name]
    devices = jax.devices()[: machine.chips]
    memory = machine.chip.memory
    with (
        tempfile.TemporaryDirectory() as scratch,
        with_stand_ins(stage(name, Path(scratch), extra_prompts)) as settings,
        quietly(),
    ):
        context = Context.on_devices(None, settings.microbatch_tokens, devices, platform=TPU, device_bytes=memory)
        trainer = make_trainer(settings, context)
        assert isinstance(trainer, OnlineTrainer)
        steps = []
        collect = trainer.collector.collect

        def noting(*given: Any) -> Any:
            batches = collect(*given)
            steps.append((batches[0].packed(), trainer.collector.engine.usage))
            return batches

        trainer.collector.collect = noting
        rehearse(trainer, settings)
    steps = steps[settings.rollout.age_limit :] if extra_prompts else steps  # The first have nothing left over.
    packed = steps[-1][0]
    usages = [dataclasses.astuple(usage) for _, usage in steps]
    usage = Usage(*map(sum, zip(*usages, strict=True)))
    figures = {
        "cache read / filled": usage.cache_read / usage.cache_seen,
        "slots busy": usage.tokens / usage.slot_steps,
    }
    figures["microbatch fill"] = packed.token_count / packed.slot_count
    return figures | {
        f"{kernel} done / needed": attention_ratio(packed, kernel) for kernel in ("splash", "hopper", "cudnn", "plain")
    }


def attention_ratio(packed: Packed, kernel: str) -> float:
    lines = [
        line
        for placed in packed.microbatches
        for line in zip(placed.batch.positions, placed.batch.subtree_ends, strict=True)
    ]
    done = sum(len(line[0]) * keys_visited(kernel, Pattern(), TPU, *line) for line in lines)
    return done / float(np.diff(packed.spans * (packed.spans + 1) / 2).sum())


def fill_with_short_completions(platform: Platform, shards: int, prompts: int = 64) -> float:
    """Groups of 8, with prompts of 400 tokens and completions of 20, under the default limits."""
    settings = config.GRPO(
        "unused", actor="unused", data="unused", rewards=len, rollout=config.Rollout(prompts, samples_per_prompt=8)
    )
    context = Context.on_devices(devices=jax.devices()[:shards], platform=platform)
    random = np.random.default_rng(0)
    starts = random.integers(50_000, size=(prompts, 400)).repeat(8, axis=0).tolist()
    sequences = [TokenSequence.completing(prompt, random.integers(50_000, size=20).tolist()) for prompt in starts]
    packed = pack(sequences, consecutive(len(sequences), 8), batch_shape(settings, Lengths(400, 400, 400, 0), context))
    return packed.token_count / packed.slot_count


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    jax.config.update("jax_num_cpu_devices", 64)
    if case == "short":
        fills = [fill_with_short_completions(TPU, chips) for chips in (1, 4, 8, 16, 64)]
        figures = {"cpu": fill_with_short_completions(CPU, 1), "tpu least": min(fills), "tpu most": max(fills)}
    else:
        name, _, extra_prompts = case.partition(":")
        figures = rehearsed(name, int(extra_prompts or 0))
    return {name: float(value) for name, value in figures.items()}

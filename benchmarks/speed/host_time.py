"""The host's time in a GRPO step of 8,192 samples, with stand-ins for the devices' programs.

Prompts and completions have mixed lengths, under limits of 512 and 1,024 tokens.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.common import Figures, Trial
from jaxrlhf import config
from jaxrlhf.commands.planning.rehearsal import rehearse
from jaxrlhf.commands.planning.stand_ins import quietly, with_stand_ins
from jaxrlhf.runtime.allocator import collect_garbage_less_often
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import PLAIN_GPU
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.loop import make_trainer

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1, "num_hidden_layers": 1}


def timed(stand_in: Any, seconds: list[float]) -> Any:
    def call(*arguments: Any) -> Any:
        start = time.process_time()
        answer = stand_in(*arguments)
        seconds.append(time.process_time() - start)
        return answer

    return call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", action=Trial, type=int, default=1024, help="groups of 8 in a step")


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    jax.config.update("jax_num_cpu_devices", 8)
    collect_garbage_less_often()  # As a run does.
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "vocab_size": 4096}))
    rollout = config.Rollout(options.prompts, samples_per_prompt=8, max_prompt_tokens=512, max_new_tokens=1024)
    settings = config.GRPO("unused", actor=str(folder), data="unused", rewards=len, rollout=rollout)
    in_stand_ins: list[float] = []
    seconds = []
    with with_stand_ins(settings) as stand_in, quietly():
        trainer = make_trainer(stand_in, Context.on_devices(platform=PLAIN_GPU))
        rehearse(trainer, stand_in)  # It leaves the stand-ins in place.
        for program in trainer.programs:
            program.stand_in = timed(program.stand_in, in_stand_ins)
        for step in (2, 3, 4):
            in_stand_ins.clear()
            start = time.process_time()
            samples = trainer.step(step).samples
            seconds.append(time.process_time() - start - sum(in_stand_ins))
        start = time.process_time()
        RunFolder(str(folder / "run")).write_samples("rollouts", step, samples)
        writing = time.process_time() - start
    return {"least_seconds": min(seconds), "most_seconds": max(seconds), "writing_seconds": writing}

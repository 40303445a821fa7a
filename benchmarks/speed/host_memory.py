"""The host's memory in a PPO step of 4,096 episodes of two tokens on average, under a case's limit of tokens.

The model is tiny and runs on the CPU, so the process's peak includes what an accelerator would hold.
"""

import argparse
import tracemalloc
from pathlib import Path

from benchmarks import models
from benchmarks.common import GIB, Figures
from benchmarks.comparison.workloads import TINY
from benchmarks.machine import peak_resident_bytes
from benchmarks.stepping import started
from jaxrlhf import config
from jaxrlhf.runtime.context import Context

CASES = ["256", "16384"]


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    stop_ids = list(range(TINY.vocabulary // 2))
    settings = config.PPO(
        "unused",
        actor=models.random_model(TINY, folder),
        data=models.random_prompts(TINY, 8, folder),
        rewards=lambda completions: list(map(len, completions)),
        rollout=config.Rollout(512, samples_per_prompt=8, max_new_tokens=int(case), stop_token_ids=stop_ids),
    )
    with started(settings, Context.on_devices()) as trainer:
        trainer.step(1)  # It compiles.
        process = peak_resident_bytes()
        tracemalloc.start()
        trainer.step(2)
    _, peak = tracemalloc.get_traced_memory()
    return {"step_mib": peak / 2**20, "process_gib": process / GIB}

"""The host's memory in a PPO step of 4,096 episodes of two tokens on average, under a limit of tokens.

python -m benchmarks.host_memory LIMIT

The model is tiny and runs on the CPU, so the process's peak includes what an accelerator would hold.
"""

import resource
import sys
import tempfile
import tracemalloc
from pathlib import Path

from benchmarks.speed import models
from benchmarks.speed.workloads import TINY
from jaxrlhf import config
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models


def main(limit: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stop_ids = list(range(TINY.vocabulary // 2))
        settings = config.PPO(
            "unused",
            actor=models.random_model(TINY, Path(scratch)),
            data=models.random_prompts(TINY, 8, Path(scratch)),
            rewards=lambda completions: list(map(len, completions)),
            rollout=config.Rollout(512, samples_per_prompt=8, max_new_tokens=int(limit), stop_token_ids=stop_ids),
        )
        trainer = make_trainer(settings, Context.on_devices())
        load_models(trainer, settings.seed, {})
        with trainer.running():
            trainer.step(1)  # It compiles.
            process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            tracemalloc.start()
            trainer.step(2)
    _, peak = tracemalloc.get_traced_memory()
    print(f"A step's objects and arrays peak at {peak / 2**20:.1f} MiB, and the process at {process:.2f} GiB.")


if __name__ == "__main__":
    main(*sys.argv[1:])

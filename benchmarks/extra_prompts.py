"""Whether `extra_prompts` learns as well as waiting does: the GRPO quick start with three seeds, both ways.

python benchmarks/extra_prompts.py OUT [OVERRIDE ...]
"""

import dataclasses
import shutil
import statistics
import sys

import jaxrlhf
from jaxrlhf.config.loading import load_config


def main(out: str, *overrides: str) -> None:
    shipped = load_config("grpo", overrides)
    for seed in range(3):
        for extra in (0, shipped.rollout.prompts_per_step):
            rollout, folder = dataclasses.replace(shipped.rollout, extra_prompts=extra), f"{out}/{seed}-{extra}"
            jaxrlhf.run(dataclasses.replace(shipped, run_dir=folder, seed=seed, rollout=rollout))
            shutil.rmtree(f"{folder}/checkpoints")
            lines = jaxrlhf.read_metrics(folder)
            age = statistics.mean(line.get("sampler/staleness", 0) for line in lines)
            first, last = lines[0], lines[-1]
            success = f"{first['initial/reward']:.3f} to {last['eval/reward']:.3f} at KL {last['eval/kl']:.2f}"
            print(f"Seed {seed}, {extra} extra prompts: held-out reward {success}, mean age {age:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

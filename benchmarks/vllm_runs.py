"""The quick start through vLLM, on-policy and one step stale: what it learns, and where its time goes.

    python benchmarks/vllm_runs.py VLLM_PYTHON OUT_FOLDER [--config.FIELD=VALUE ...]

Generation is the time that the trainer waits for completions. Overlap hides the share by which that wait gets shorter.
"""

import json
import statistics
import sys
from pathlib import Path

import jaxrlhf
from jaxrlhf.config.loading import load_config


def measure(python: str, out: Path, staleness: int, overrides: list[str]) -> dict[str, float]:
    engine = f"--config.rollout.engine=VLLM({python!r}, max_staleness={staleness})"
    jaxrlhf.run(load_config("ppo", [engine, f"--config.run_dir={out}", *overrides]))
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steady = lines[2:-1]  # The first steps start the server, and the last one has no next batch to generate.
    return {
        "Reward, steps 1-3": statistics.mean(line["reward/mean"] for line in lines[:3]),
        "Reward, last 5 steps": statistics.mean(line["reward/mean"] for line in lines[-5:]),
        "KL, last 5 steps": statistics.mean(line["kl/mean"] for line in lines[-5:]),
        "Largest sampler/logprob_gap": max(line["sampler/logprob_gap"] for line in lines),
        "Largest sampler/probe_gap": max(line["sampler/probe_gap"] for line in lines),
        **{
            f"Median seconds: {phase}": statistics.median(line.get(f"time/{phase}", 0) for line in steady)
            for phase in ("step", "sync", "generate")
        },
    }


def main(python: str, out: str, *overrides: str) -> None:
    fresh, stale = (measure(python, Path(out, f"staleness_{n}"), n, list(overrides)) for n in (0, 1))
    print("| | On-policy | One step stale |\n|---|---|---|")
    for name in fresh:
        print(f"| {name} | {fresh[name]:.3g} | {stale[name]:.3g} |")
    waiting = "Median seconds: generate"
    print(f"\nOverlap hides {1 - stale[waiting] / fresh[waiting]:.0%} of generation.")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs a benchmark, and stores each case's figures in benchmarks/results/NAME.json. `NAME --help` gives its options."""

import argparse
import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType

from benchmarks import records
from benchmarks.common import in_own_process

# Each module has `measure(case, options, folder)`, which returns plain data. The folder is empty, and is deleted
# afterwards. It may have `add_arguments(parser)`, `CASES`, and `MORE_CASES`, which run only when they are named.
BENCHMARKS = {
    "comparison": ("comparison.pairs", "Speed and peak memory beside TRL"),
    "data": ("speed.data", "The time to prepare prompts, with and without the cache"),
    "endpoint": ("speed.endpoint", "A step whose agent calls the endpoint, against built-in tools"),
    "host_memory": ("speed.host_memory", "The host's memory under a low and a high limit of tokens"),
    "host_time": ("speed.host_time", "The host's time in a step of 8,192 samples"),
    "idle_work": ("speed.idle_work", "What unused limits and groups without advantages cost"),
    "overlap": ("speed.overlap", "Episodes per hour with slow tools, with and without extra_prompts"),
    "own_loop": ("speed.own_loop", "A step through Policy, against the stage's"),
    "vllm_sync": ("speed.vllm_sync", "The time to send weights to vLLM"),
    "shipped": ("learning.shipped", "A shipped config's held-out figures, before and after training"),
    "recipe": ("learning.recipe", "What the three stages of scripts/three_stages.sh learn"),
    "examples": ("learning.examples", "What the loops in examples/ learn"),
    "agent_control": ("learning.agent_control", "The agent quick start with the answer withheld"),
    "extra_prompts": ("learning.extra_prompts", "What the agent quick start learns with and without overlap"),
    "pretraining_mix": ("learning.pretraining_mix", "Held-out text loss, with and without a pretraining loss"),
    "public_task": ("learning.public_task", "GRPO on reasoning-gym's chain_sum, beside TRL"),
    "reward_accuracy": ("learning.reward_accuracy", "A reward model's held-out accuracy, beside TRL"),
    "counts": ("counted.counts", "Work that is done in vain, from the host's scheduling and packing"),
    "launches": ("counted.launches", "Kernels, loops and overlap in programs compiled for H100s"),
    "plans": ("counted.plans", "What fits on H100s"),
    "kernels": ("gpu.kernels", "The time of each GPU kernel, against its reference"),
}
# These store no figures. Each module has `main(arguments)`, which returns the exit status.
COMMANDS = {
    "page": ("page", "Makes docs/figures.md and the README's table from the stored results"),
    "check_gpu": ("gpu.command", "What scripts/check_gpu.sh runs"),
    "check_tpu": ("gpu.kernels", "What scripts/check_tpu.sh runs"),
}
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "WANDB_MODE": "disabled",
}


def parse_name(arguments: list[str]) -> str:
    everything = BENCHMARKS | COMMANDS
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        usage="%(prog)s NAME [CASE ...] [options]",
        description=__doc__,
        epilog="\n".join(f"  {name:17}{summary}" for name, (_, summary) in everything.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=everything, metavar="NAME", help="one of those below")
    return parser.parse_args(arguments[:1]).name


def parse_options(name: str, benchmark: ModuleType, arguments: list[str]) -> argparse.Namespace:
    usual = list(getattr(benchmark, "CASES", ["all"]))
    more = list(getattr(benchmark, "MORE_CASES", []))
    meaning = f"default: {' '.join(usual)}"
    if more:
        meaning += f". Others: {' '.join(more)}"
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=benchmark.__doc__)
    parser.add_argument("cases", nargs="*", default=usual, metavar="CASE", help=meaning)
    parser.add_argument("--no-store", dest="store", action="store_false", help="only print the figures")
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    for case in options.cases:
        if case not in usual + more:
            parser.error(f"There is no case {case}. There are: {' '.join(usual + more)}")
    return options


def run(name: str, benchmark: ModuleType, arguments: list[str]) -> int:
    """Runs each case in a process of its own, and goes on past a failure."""
    options = parse_options(name, benchmark, arguments)
    status = 0
    for case in options.cases:
        origin = records.origin([name, *arguments])
        try:
            with tempfile.TemporaryDirectory() as folder:
                figures = in_own_process(benchmark.measure, case, options, Path(folder))
        except Exception:
            traceback.print_exc()
            status = 1
            continue
        print(f"{name} {case}: {json.dumps(figures, indent=1, default=float)}", flush=True)
        if options.store:
            records.store(name, case, origin | {"figures": figures})
            print("Stored. `python -m benchmarks page` updates the manual.", flush=True)
    return status


def main(arguments: list[str]) -> int:
    name = parse_name(arguments)
    if name in COMMANDS:
        return importlib.import_module(f"benchmarks.{COMMANDS[name][0]}").main(arguments[1:])
    # JAX and the Hugging Face libraries read these when they are imported.
    os.environ.update(_ENVIRONMENT)
    if name != "kernels":
        os.environ["JAX_PLATFORMS"] = "cpu"
    return run(name, importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}"), arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

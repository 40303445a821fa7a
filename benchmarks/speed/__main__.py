"""Runs jaxrlhf, TRL and Tunix in turn on the same work, and prints Markdown tables of all results in the work folder.

Where JAX sees a GPU, it runs PPO on random weights of Qwen2.5's shapes instead, and needs no network.
"""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

# Set before anything imports JAX or a Hugging Face library. The tools' processes inherit them.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)

from benchmarks.speed import machine
from benchmarks.speed.batches import with_batches
from benchmarks.speed.job import OURS, Job
from benchmarks.speed.launch import launch
from benchmarks.speed.peers import Interpreter, Peers
from benchmarks.speed.tables import load_results, render
from benchmarks.speed.workloads import CPU_WORKLOADS, GPU_WORKLOADS, HH, Workloads

_FAMILIES = ("scaling", "sharing", "length")
# TRL has nothing to compile, so it takes these without a warm-up. Its peak memory is then too low to compare, as
# PyTorch makes Adam's state only at the end of the first step.
_LONG_STEPS = ("long_tail", "agent")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add, names = parser.add_argument, [*CPU_WORKLOADS, *_FAMILIES, *GPU_WORKLOADS]
    add("--work-dir", type=Path, default=Path("runs/speed"), help="holds the peers, models, logs and results")
    add("--only", nargs="+", choices=names, metavar="WORKLOAD", help=f"some of: {', '.join(names)}")
    add("--tools", nargs="+", choices=[OURS, "trl", "tunix"], help="default: all; on GPU shapes, those installed")
    add("--steps", type=int, help="timed steps (default: 2, or 3 for sft and reward); the quick start ignores it")
    add("--warmup", type=int, help="steps before those (default: 1)")
    add("--data", type=Path, help="a file of hh-rlhf pairs (default: the Hub's harmless-base test split)")
    add("--microbatch", type=int, help="the peers' sequences or pairs in a pass; each size keeps its own result")
    add("--continuous-batching", action="store_true", help="in TRL's GRPO; this keeps its own result too")
    add("--microbatch-tokens", type=int, help="jaxrlhf's setting of that name")
    add("--model", help="a Hub name or folder, in place of the CPU workloads' language models")
    add("--target", type=float, help="the quick start's reward (default: 0.9)")
    add("--gpu-shapes", action="store_true", help="run the GPU workloads even without a GPU")
    add("--tiny", action="store_true", help="the GPU workloads at toy sizes, to try them on a CPU")
    add("--unchecked", action="store_true", help="do not run gpu_check before the other GPU workloads")
    add("--torch-python", default="python3.11", help="the Python for TRL's environment")
    add("--tunix-python", default="python3.12", help="the Python for Tunix's environment")
    add("--table", action="store_true", help="run nothing, and only print the tables")
    options = parser.parse_args(arguments)
    if any(size is not None and size < 1 for size in (options.steps, options.warmup, options.microbatch)):
        parser.error("--steps, --warmup and --microbatch must be at least 1.")
    return options


def adjusted(job: Job, options: argparse.Namespace) -> Job:
    changes = {name: getattr(options, name) or getattr(job, name) for name in ("microbatch", "microbatch_tokens")}
    if job.target is not None:
        changes["target"] = options.target or job.target
    elif not job.workload.startswith("sharing"):
        warmup = options.warmup or job.warmup
        changes |= {"warmup": warmup, "steps": warmup + (options.steps or job.steps - job.warmup)}
    if job.batch_size * job.group_size % changes["microbatch"]:
        raise SystemExit(f"--microbatch must divide the {job.batch_size * job.group_size} of a {job.workload} step.")
    return dataclasses.replace(job, **changes, continuous_batching=options.continuous_batching)


def run_all(options: argparse.Namespace, work_dir: Path) -> bool:
    gpu_only = options.gpu_shapes or options.tiny
    wants_gpu = not options.only or any(name in GPU_WORKLOADS for name in options.only)
    on_gpu = wants_gpu and machine.has_gpu()
    table = GPU_WORKLOADS if on_gpu or gpu_only else CPU_WORKLOADS
    names = [name for name in table if not options.only or {name, _family(name)} & set(options.only)]
    if not names:
        raise SystemExit("--only names nothing that runs here. The GPU workloads need a GPU, --gpu-shapes or --tiny.")
    peers = Peers(work_dir / "peers", options.torch_python, options.tunix_python)
    if table is GPU_WORKLOADS:
        names = names if options.unchecked else list(dict.fromkeys(["gpu_check", *names]))
        tools = options.tools or [OURS] + ["trl"] * peers.has_trl_ppo()
    else:
        tools = options.tools or [OURS, "trl", "tunix"]
    # All installing comes first, so that none of it disturbs a measurement.
    cells = {
        name: [(tool, runner, _interpreter(peers, runner)) for tool, runner in table[name].items() if tool in tools]
        for name in names
    }
    source = {"path": str(options.data.resolve())} if options.data else HH
    workloads, succeeded = Workloads(work_dir / "models", source, options.model, options.tiny), True
    for name in filter(cells.get, names):
        job = with_batches(adjusted(workloads.job(name), options))
        for tool, runner, interpreter in cells[name]:
            own = dataclasses.replace(job, tool=tool, on_gpu=on_gpu)
            if tool == "trl" and name in _LONG_STEPS:
                own = dataclasses.replace(
                    own, warmup=0, steps=job.steps - job.warmup, batches=job.batches[job.warmup :]
                )
            succeeded &= launch(own, runner, interpreter, work_dir)
        if name == "gpu_check" and not succeeded:
            break  # The speed of wrong results means nothing.
    return succeeded


def _family(name: str) -> str:
    return name.split("_")[0] if name.startswith(_FAMILIES) else name


def _interpreter(peers: Peers, runner: str) -> Interpreter:
    if runner.startswith("trl"):
        return peers.trl(ppo=runner == "trl_ppo")
    return peers.tunix() if runner.startswith("tunix") else Interpreter()


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    work_dir = options.work_dir.resolve()
    succeeded = options.table or run_all(options, work_dir)
    print(render(load_results(work_dir / "results")))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs jaxrlhf and then TRL on the same work, with the same warm-up. It needs the `test` extra."""

import argparse
import dataclasses
import os
from pathlib import Path

from benchmarks.common import Figures, Trial
from benchmarks.comparison.batches import with_batches
from benchmarks.comparison.figures import compared
from benchmarks.comparison.job import OURS, Job
from benchmarks.comparison.launch import launch
from benchmarks.comparison.workloads import HH, TRL_RUNNERS, Workloads

CASES = list(TRL_RUNNERS)
_JOB_OPTIONS = ("warmup", "microbatch", "microbatch_tokens", "continuous_batching", "target")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--work-dir", type=Path, default=Path("runs/comparison"), help="keeps models and logs (default: %(default)s)")
    add("--data", type=Path, help="a copy of hh-rlhf's harmless-base test split (default: the Hub's)")
    add("--alone", action=Trial, nargs=0, help="leave out TRL")
    add("--steps", action=Trial, type=int, help="timed steps")
    add("--warmup", action=Trial, type=int, help="steps before those")
    add("--microbatch", action=Trial, type=int, help="TRL's sequences or pairs in a pass")
    add("--continuous-batching", action=Trial, nargs=0, help="in TRL's GRPO")
    add("--microbatch-tokens", action=Trial, type=int, help="jaxrlhf's setting of that name")
    add("--model", action=Trial, help="a Hub name or folder, in place of the language models")
    add("--target", action=Trial, type=float, help="train until this reward")


def adjusted(job: Job, options: argparse.Namespace) -> Job:
    if any(size is not None and size < 1 for size in (options.steps, options.warmup, options.microbatch)):
        raise SystemExit("--steps, --warmup and --microbatch must be at least 1.")
    timed_steps = options.steps or job.steps - job.warmup
    job = dataclasses.replace(job, **{name: getattr(options, name) for name in _JOB_OPTIONS if getattr(options, name)})
    if job.batch_size * job.group_size % job.microbatch:
        raise SystemExit(f"--microbatch must divide the {job.batch_size * job.group_size} of a {job.workload} step.")
    return dataclasses.replace(job, steps=job.warmup + timed_steps)


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # The time to the first step includes compiling.
    work_dir = options.work_dir.resolve()
    source = {"path": str(options.data.resolve())} if options.data else HH
    job = Workloads(work_dir / "models", source, options.model).job(case)
    job = with_batches(adjusted(job, options))
    results = {OURS: launch(job, "ours", work_dir)}
    if TRL_RUNNERS[case] and not options.alone:
        results["trl"] = launch(dataclasses.replace(job, tool="trl"), TRL_RUNNERS[case], work_dir)
    return compared(results)

"""Runs a job in a process of its own, and keeps its result."""

import dataclasses
import datetime
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed import machine
from benchmarks.speed.job import OURS, Job
from benchmarks.speed.peers import Interpreter
from benchmarks.speed.workloads import ROOT

_LOG_LINES = 25


def launch(job: Job, runner: str, interpreter: Interpreter, work_dir: Path) -> bool:
    """Whether it succeeded. A peer has a result for each microbatch size, so that sizes can be compared."""
    name = f"{job.workload}-{job.tool}" + (
        "" if job.tool == OURS else f"-{job.microbatch}" + "-continuous" * job.continuous_batching
    )
    folder, result = work_dir / "jobs" / name, work_dir / "results" / f"{name}.json"
    shutil.rmtree(folder, ignore_errors=True)
    result.unlink(missing_ok=True)
    folder.mkdir(parents=True)
    job = dataclasses.replace(job, folder=str(folder))
    job.save(folder / "job.json")
    print(f"Running {name}. The log is {folder / 'log.txt'}.", file=sys.stderr, flush=True)

    environment, rate = _environment(job, interpreter), machine.matrix_rate()
    with (folder / "log.txt").open("w") as log:
        started = time.time()
        command = [interpreter.python, "-m", "benchmarks.speed.worker", runner, str(folder / "job.json"), str(started)]
        status = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=ROOT).returncode
        seconds = time.time() - started
    for bulky in ("run/checkpoints", "run/export", "saved", "cache"):
        shutil.rmtree(folder / bulky, ignore_errors=True)
    if status:
        tail = (folder / "log.txt").read_text(errors="replace").splitlines()[-_LOG_LINES:]
        print(*tail, f"{name} failed with status {status}.", sep="\n", file=sys.stderr)
        return False

    facts = {
        "job": dataclasses.asdict(dataclasses.replace(job, batches=[])),
        "process_seconds": seconds,
        "matrix_rate": max(rate, machine.matrix_rate()),  # Other work on the machine can only lower it.
        "cold": "JAX_COMPILATION_CACHE_DIR" not in environment,
        "host": machine.describe_host(),
        "date": datetime.date.today().isoformat(),
    }
    result.parent.mkdir(exist_ok=True)
    result.write_text(json.dumps(facts | json.loads((folder / "figures.json").read_text()), indent=1))
    return True


def _environment(job: Job, interpreter: Interpreter) -> dict[str, str]:
    environment = os.environ | {
        "JAX_PLATFORMS": "cuda,cpu" if job.on_gpu else "cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [*interpreter.paths, os.environ.get("PYTHONPATH")])),
    }
    if job.target is not None:  # A first run: no compiled programs, and no prepared data.
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        environment["JAXRLHF_CACHE"] = str(Path(job.folder) / "cache")
    elif "JAX_COMPILATION_CACHE_DIR" not in environment:  # Only the data is kept, as the peers get theirs tokenised.
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    return environment

"""Runs a job in a process of its own."""

import dataclasses
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import machine
from benchmarks.common import ROOT
from benchmarks.comparison.figures import Result
from benchmarks.comparison.job import Job

_TRL_WITH_PPO = "1.12.0"  # The newest releases have no PPO trainer.
_LOG_LINES = 25


def launch(job: Job, runner: str, work_dir: Path) -> Result:
    """`runner` names a module in `runners`."""
    folder = work_dir / "jobs" / f"{job.workload}-{job.tool}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    job = dataclasses.replace(job, folder=str(folder))
    job.save(folder / "job.json")
    environment = _environment(job)
    if runner == "trl_ppo" and not has_trl_ppo():
        paths = [str(_installed_trl_ppo(work_dir)), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    print(f"Running {folder.name}. The log is {folder / 'log.txt'}.", file=sys.stderr, flush=True)
    rate = machine.matrix_rate()
    with (folder / "log.txt").open("w") as log:
        started = time.time()
        command = [sys.executable, "-m", "benchmarks.comparison.worker", runner, folder / "job.json", str(started)]
        status = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=ROOT).returncode
        seconds = time.time() - started
    for bulky in ("run/checkpoints", "run/export", "saved", "cache"):
        shutil.rmtree(folder / bulky, ignore_errors=True)
    if status:
        tail = (folder / "log.txt").read_text(errors="replace").splitlines()[-_LOG_LINES:]
        raise RuntimeError("\n".join([f"{folder.name} failed with status {status}.", *tail]))

    found = json.loads((folder / "figures.json").read_text())
    found["process_seconds"] = seconds
    found["matrix_rate"] = max(rate, machine.matrix_rate())  # Other work on the machine can only lower it.
    return Result(job, found)


def has_trl_ppo() -> bool:
    return any(found.version == _TRL_WITH_PPO for found in importlib.metadata.distributions(name="trl"))


def _installed_trl_ppo(work_dir: Path) -> Path:
    """A folder with that release alone. It uses this environment's PyTorch and Transformers."""
    folder = work_dir / f"trl-{_TRL_WITH_PPO}"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, f"trl=={_TRL_WITH_PPO}"], check=True)
    return folder


def _environment(job: Job) -> dict[str, str]:
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu" if job.on_gpu else "cpu"}
    if job.target is not None:  # A first run: no compiled programs, and no prepared data.
        environment["JAXRLHF_CACHE"] = str(Path(job.folder) / "cache")
    elif "JAX_COMPILATION_CACHE_DIR" not in environment:  # Only the data is kept, as TRL gets its own tokenised.
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    return environment

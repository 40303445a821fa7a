"""Checks jaxrlhf on one GPU, without a network. It goes on past a failure, and writes all results to one file."""

import argparse
import concurrent.futures
import contextlib
import datetime
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.gpu.checks import ALONE, SIDE_BY_SIDE
from jaxrlhf.runtime.attached import visible_gpus

_LOG_LINES = 40
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TPU_SKIP_MDS_QUERY": "1",
}


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/check_gpu.sh", description=__doc__)
    add = parser.add_argument
    names = [*SIDE_BY_SIDE, *ALONE]
    add("--out", type=Path, default=Path("runs/gpu_check.json"), help="the result file (default: %(default)s)")
    add("--only", nargs="+", choices=names, default=names, metavar="CHECK", help=f"some of: {', '.join(names)}")
    add("--seconds", type=float, default=900, help="checks still running then are ended, and fail (default: 900)")
    add("--toy", action="store_true", help="run on a CPU at toy sizes, to try the checks themselves")
    return parser.parse_args(arguments)


def run_check(name: str, folder: Path, toy: bool, deadline: float) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang ends nothing else."""
    environment = os.environ | _OFFLINE | {"JAX_PLATFORMS": "cpu" if toy else "cuda,cpu"}
    gpus = visible_gpus()[: 2 if name == "vllm_nccl" else 1]
    environment["CUDA_VISIBLE_DEVICES"] = "" if toy else ",".join(gpus) or "0"
    if name in SIDE_BY_SIDE:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-m", "benchmarks.gpu.checks", name, str(folder), "toy" if toy else "gpu"]
    log = folder / f"{name}.log"
    found = folder / f"{name}.json"
    started = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
        try:
            ending = f"It ended with status {process.wait(max(deadline - started, 0))}."
        except subprocess.TimeoutExpired:
            ending = "The time was up."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    result = json.loads(found.read_text()) if found.exists() else {"status": "failed", "reason": ending}
    if result["status"] == "failed":
        result["log"] = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    result["seconds"] = round(time.monotonic() - started, 1)
    print(f"{name}: {result['status']} after {result['seconds']} s. {result.get('reason', '')}", flush=True)
    return result


def describe_gpus() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip() if shutil.which(query[0]) else None


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    started = time.monotonic()
    if not options.toy and not machine.has_gpu():
        sys.exit("JAX finds no GPU. Install the extra [cuda13] or [cuda], or try the checks on a CPU with --toy.")
    checks: dict[str, Any] = {}
    facts = {"date": str(datetime.date.today()), "host": machine.describe_host(), "gpus": describe_gpus()}
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def record(name: str, result: dict[str, Any]) -> None:
        checks[name] = result
        report = facts | {"toy": options.toy, "seconds": round(time.monotonic() - started), "checks": checks}
        options.out.write_text(json.dumps(report, indent=1) + "\n")

    with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:

        def run(name: str) -> dict[str, Any]:
            # The small checks get half of the time at most, so that one that hangs leaves some for the rest.
            seconds = options.seconds / (2 if name in SIDE_BY_SIDE else 1)
            return run_check(name, Path(scratch).resolve(), options.toy, started + seconds)

        small = [name for name in SIDE_BY_SIDE if name in options.only]
        with concurrent.futures.ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
            for name, result in zip(small, pool.map(run, small), strict=True):
                record(name, result)
        for name in ALONE:
            if name in options.only:
                record(name, run(name))
    print(f"The results are in {options.out}")
    return int(any(result["status"] == "failed" for result in checks.values()))

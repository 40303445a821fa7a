"""The speed benchmark's GPU workloads, one at a time."""

import contextlib
import io
from pathlib import Path

from benchmarks.gpu.outcomes import Figures, require
from benchmarks.speed.__main__ import main as benchmark
from benchmarks.speed.job import OURS
from benchmarks.speed.tables import load_results


def against_plain(folder: Path, toy: bool) -> Figures:
    return _run("gpu_check", folder, toy)


def small(folder: Path, toy: bool) -> Figures:
    return _run("gpu_0.5b", folder, toy)


def large(folder: Path, toy: bool) -> Figures:
    return _run("gpu_1.5b", folder, toy)


def _run(workload: str, folder: Path, toy: bool) -> Figures:
    arguments = ["--work-dir", str(folder / "speed"), "--only", workload, "--unchecked", *["--tiny"] * toy]
    with contextlib.redirect_stdout(io.StringIO()) as tables:
        status = benchmark(arguments)
    figures: Figures = {"tables": tables.getvalue().splitlines()}
    for result in load_results(folder / "speed/results"):
        if (result.job.workload, result.job.tool) == (workload, OURS) and "steps" in result.found:
            figures |= {"timed_steps": result.timed, "peak_bytes": result.found["peak_bytes"]}
    return require(status == 0, "The benchmark failed.", figures)

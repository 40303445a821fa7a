"""The comparison's GPU workloads. TRL runs too if its release with a PPO trainer is installed."""

import dataclasses
import json
from pathlib import Path

from benchmarks.common import Figures
from benchmarks.comparison.batches import with_batches
from benchmarks.comparison.figures import compared
from benchmarks.comparison.job import OURS, Job
from benchmarks.comparison.launch import has_trl_ppo, launch
from benchmarks.comparison.workloads import Workloads


def against_plain(folder: Path, toy: bool) -> Figures:
    return launch(_job("gpu_check", folder, toy), "gpu_check", folder / "speed").found


def small(folder: Path, toy: bool) -> Figures:
    return _timed("gpu_0.5b", folder, toy)


def large(folder: Path, toy: bool) -> Figures:
    return _timed("gpu_1.5b", folder, toy)


def _job(workload: str, folder: Path, toy: bool) -> Job:
    job = Workloads(folder / "speed/models", {}, tiny=toy).job(workload)
    return with_batches(dataclasses.replace(job, on_gpu=not toy))


def _timed(workload: str, folder: Path, toy: bool) -> Figures:
    job = _job(workload, folder, toy)
    ours = launch(job, "ours", folder / "speed")
    results = {OURS: ours}
    if has_trl_ppo():
        results["trl"] = launch(dataclasses.replace(job, tool="trl"), "trl_ppo", folder / "speed")
    figures = compared(results) | {"timed_steps": ours.timed, "peak_bytes": ours.found["peak_bytes"]}

    file = folder / "ppo_against_plain.json"  # That check measures the card's limits.
    limits = json.loads(file.read_text()).get("figures") if file.exists() else None
    if limits:
        figures["update_mfu"] = ours.update_share_of(limits["rated"])
        figures["update_share_of_measured_rate"] = ours.update_share_of(limits["device_rate"])
        figures["decoding_share_of_bandwidth"] = ours.decode_share_of(limits["bandwidth"])
    return figures

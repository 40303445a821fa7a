"""Measures a job's steps from inside the tool's process."""

import collections
import dataclasses
import functools
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.comparison.flops import Sample, offline_work, online_work
from benchmarks.comparison.job import Job
from benchmarks.machine import peak_resident_bytes

_REWARD_WINDOW = 3


class Recorder:
    """`started` is when the process was started. `wait` returns once the device has done all queued work."""

    def __init__(self, job: Job, started: float) -> None:
        self._job = job
        self._started = started
        self._step_started = started
        self.wait: Callable[[], object] = lambda: None
        self.samples: list[Sample] = []
        self.phases: dict[str, float] = collections.defaultdict(float)
        self.steps: list[dict[str, Any]] = []

    def begin(self) -> None:
        self._step_started = time.time()

    def time_calls(self, owner: Any, name: str, phase: str) -> None:
        """Adds the time in `owner.name` to a phase."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def timed(*arguments: Any, **options: Any) -> Any:
            self.wait()
            start = time.perf_counter()
            result = original(*arguments, **options)
            self.wait()
            self.phases[phase] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    def end_step(self, at_least: float = 0.0, **figures: Any) -> None:
        """A step lasts from the end of the one before, so that nothing between steps goes uncounted."""
        self.wait()
        now = time.time()
        job = self._job
        batch = job.batches[len(self.steps)]
        if job.new_tokens:
            wanted = [example["input_ids"] for example in batch] * job.group_size
            if sorted(prompt for prompt, _ in self.samples) != sorted(wanted):
                raise RuntimeError(f"{job.tool} did not get the planned prompts in step {len(self.steps) + 1}.")
        work = online_work(job, self.samples) if job.new_tokens else offline_work(job, batch)
        step = {"seconds": max(now - self._step_started, at_least), "ended": now - self._started, **figures}
        step |= {"phases": dict(self.phases), "lengths": [length for _, length in self.samples]}
        self.steps.append(step | dataclasses.asdict(work))
        print(f"Step {len(self.steps)}: {step['seconds']:.2f} s, {work.tokens} tokens, {figures}", flush=True)
        self._step_started = now
        self.samples = []
        self.phases.clear()

    @property
    def at_target(self) -> bool:
        if self._job.target is None or len(self.steps) < _REWARD_WINDOW:
            return False
        return statistics.mean(step["reward"] for step in self.steps[-_REWARD_WINDOW:]) >= self._job.target

    def save(self, packages: list[str], device_peak: int | None = None) -> None:
        versions = {name: _version(name) for name in packages}
        peak = device_peak or peak_resident_bytes()
        figures = {"steps": self.steps, "at_target": self.at_target, "peak_bytes": peak, "versions": versions}
        save_figures(self._job, figures)


def save_figures(job: Job, figures: dict[str, Any]) -> None:
    (Path(job.folder) / "figures.json").write_text(json.dumps(figures))


def _version(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "from source")

"""The arithmetic from a job's steps to its figures."""

import statistics
from dataclasses import dataclass
from typing import Any

from benchmarks.common import GIB, Figures
from benchmarks.comparison.job import OURS, Job

_UPDATE_PHASES = ("actor", "critic")
_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Result:
    job: Job
    found: dict[str, Any]

    @property
    def timed(self) -> list[dict[str, Any]]:
        return self.found["steps"][self.job.warmup :]

    @property
    def median_seconds(self) -> float:
        return statistics.median(step["seconds"] for step in self.timed)

    @property
    def first_step_seconds(self) -> float:
        """From the start of the process to the end of its first step."""
        return self.found["steps"][0]["ended"]

    @property
    def seconds_to_target(self) -> float | None:
        return self.found["steps"][-1]["ended"] if self.found["at_target"] else None

    @property
    def tokens_per_second(self) -> float:
        return self._total("tokens") / self._total("seconds")

    @property
    def compilations(self) -> int:
        return sum(step.get("compilations", 0) for step in self.timed)

    @property
    def phases(self) -> dict[str, float]:
        """Mean seconds a step, and what no timer covers."""
        names = dict.fromkeys(name for step in self.timed for name in step["phases"])
        seconds = {name: self._phase(name) for name in names}
        seconds["rest"] = max(self._total("seconds") - sum(seconds.values()), 0)
        return {name: total / len(self.timed) for name, total in seconds.items()}

    def share_of(self, flops_per_second: float) -> float:
        return self._total("flops") / self._total("seconds") / flops_per_second

    def update_share_of(self, flops_per_second: float) -> float:
        return self._total("update_flops") / sum(map(self._phase, _UPDATE_PHASES)) / flops_per_second

    def decode_share_of(self, bytes_per_second: float) -> float:
        """Too low rather than too high: the phase includes the prefill."""
        return self._total("decode_values") * _BYTES[self.job.dtype] / self._phase("generate") / bytes_per_second

    def summary(self) -> Figures:
        return {
            "version": next(iter(self.found["versions"].values())),  # The tool's own comes first.
            "steps": len(self.found["steps"]),
            "step_seconds": self.median_seconds,
            "tokens_per_second": self.tokens_per_second,
            "peak_gib": self.found["peak_bytes"] / GIB,
            "first_step_seconds": self.first_step_seconds,
            "seconds_to_target": self.seconds_to_target,
            "process_seconds": self.found["process_seconds"],
            "mfu": None if self.job.on_gpu else self.share_of(self.found["matrix_rate"]),
            "compilations": self.compilations,
            "phases": self.phases,
        }

    def _total(self, name: str) -> float:
        return sum(step[name] for step in self.timed)

    def _phase(self, name: str) -> float:
        return sum(step["phases"].get(name, 0) for step in self.timed)


def compared(results: dict[str, Result]) -> Figures:
    """Each tool's figures, and how many times as many tokens a second we train as TRL does."""
    figures: Figures = {"tools": {tool: result.summary() for tool, result in results.items()}}
    if "trl" in results:
        figures["speed_ratio"] = results[OURS].tokens_per_second / results["trl"].tokens_per_second
    return figures

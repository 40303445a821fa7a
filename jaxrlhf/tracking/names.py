"""Metric names that both their makers and their readers must know."""

from collections.abc import Iterable, Mapping
from typing import Any

REWARD_STATISTICS = ("mean", "std", "unscored", "truncated")  # Any other name under `reward/` is a reward's own.
BROUGHT_REWARDS = ("environment", "agent")  # These may give no score on purpose, and leave that to other rewards.


def of_source(label: str, name: str) -> str:
    """The name of a training metric, for one source's episodes."""
    return f"source/{label}/{'reward' if name == 'reward/mean' else name}"


def by_source(line: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each source that a step has drawn from, its metrics under their usual names."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in line.items():
        if key.startswith("source/") and key.count("/") > 1:
            _, label, name = key.split("/", 2)
            found.setdefault(label, {})["reward/mean" if name == "reward" else name] = value
    return {label: metrics for label, metrics in found.items() if metrics.get("episodes")}


def evaluated_sources(names: Iterable[str]) -> list[str]:
    """The labels in an evaluation's metrics."""
    split = (name.partition("/") for name in names)
    return [label for label, _, rest in split if rest == "count" and label != "reward"]

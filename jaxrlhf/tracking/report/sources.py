"""How many episodes a run and each of its sources have had, and how many of them went unscored."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf.tracking.history import History
from jaxrlhf.tracking.names import REWARD_STATISTICS, of_source

UNSCORED_SHARE = "unscored_share"
_EPISODES = "episodes"
_LATEST_STEPS = 20
_TITLES = {
    "reward/mean": "Reward",
    "teacher/kl": "KL to the teacher",
    "completion/length": "Tokens",
    "completion/finished": "Share finished",
    "episode/turns": "Turns",
    "tools/calls": "Tool calls",
    "episode/branches": "Branches",
}


class Unscored(NamedTuple):
    episodes: int
    of: int


class SourceFigures(NamedTuple):
    label: str
    episodes: int
    unscored: Unscored | None
    latest: dict[str, float]  # Means over the latest steps that drew from it.
    steps: int  # How many those are.


def with_unscored_shares(history: History, record: dict[str, Any]) -> History:
    """The history with the share of unscored episodes added, for the run and for each source that had any."""
    if "reward/unscored" not in history.columns:
        return history
    columns = history.columns | {_EPISODES: _episodes_by_step(history, record)}
    for prefix in ["", *(of_source(label, "") for label in history.sources)]:
        counts = history.column(f"{prefix}reward/unscored")
        if np.nansum(counts):
            columns[prefix + UNSCORED_SHARE] = counts / np.maximum(columns[prefix + _EPISODES], 1)
    return dataclasses.replace(history, columns=columns)


def _episodes_by_step(history: History, record: dict[str, Any]) -> np.ndarray:
    """Each step's episodes. Without metrics by source they follow from the config, and are NaN before it changed."""
    if history.sources:
        return np.nansum([history.column(of_source(label, _EPISODES)) for label in history.sources], axis=0)
    rollout = record["config"]["rollout"]
    rounds = np.nan_to_num(history.column("groups/rounds"), nan=1)
    changes = record.get("changes", [])
    resized = [each["step"] for each in changes if re.search("prompts_per_step|samples_per_prompt", each["change"])]
    is_known = history.steps > max(resized, default=0)
    return np.where(is_known, rounds * rollout["prompts_per_step"] * rollout["samples_per_prompt"], np.nan)


def unscored(history: History, prefix: str = "") -> Unscored | None:
    """The whole run's unscored episodes, from a history that `with_unscored_shares` gave."""
    counts = history.column(f"{prefix}reward/unscored")
    episodes = history.column(prefix + _EPISODES)
    is_known = np.isfinite(counts) & np.isfinite(episodes)
    return Unscored(int(counts[is_known].sum()), int(episodes[is_known].sum())) if is_known.any() else None


def by_source(history: History) -> list[SourceFigures]:
    """Each source's figures. The list is empty for a lone source, whose figures are the run's."""
    return [_figures(history, label) for label in history.sources] if len(history.sources) > 1 else []


def _figures(history: History, label: str) -> SourceFigures:
    episodes = history.column(of_source(label, _EPISODES))
    latest = np.flatnonzero(episodes > 0)[-_LATEST_STEPS:]
    rewards = [name for name in history.names_under(of_source(label, "reward/")) if name not in REWARD_STATISTICS]
    titles = _TITLES | {f"reward/{name}": f"Reward: {name}" for name in rewards}
    means = {}
    for name, title in titles.items():
        values = history.column(of_source(label, name))[latest]
        is_known = np.isfinite(values)
        if is_known.any():
            means[title] = float(np.average(values[is_known], weights=episodes[latest][is_known]))
    return SourceFigures(label, int(np.nansum(episodes)), unscored(history, of_source(label, "")), means, len(latest))

"""What an online step logs of its episodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics, mean
from jaxrlhf.config.sources import Task
from jaxrlhf.data.labels import are_told_apart
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.tracking.names import of_source

_COUNTS = ("tools/calls", "tools/errors", "tools/truncated", "episode/cut_turns")
_ELSEWHERE = {
    "masked": "sampler/masked",
    "teacher_kl": "teacher/kl",
    "routing_mismatch": "moe/routing_mismatch",
    "load_imbalance": "moe/load_imbalance",
}
_LIMITS = {"length": "max_new_tokens", "max_turns": "max_turns", "max_episode_tokens": "max_episode_tokens"}


def of_episodes(settings: config.Online, drawn: EpisodeBatch, labels: Sequence[str]) -> Metrics:
    """The metrics of all episodes, and of each source's. `labels` are those of the training sources."""
    tasks = settings.tasks
    metrics = _of_tasks(settings, drawn, dict(enumerate(tasks[: len(labels)])))
    if "groups/no_signal" in metrics:
        metrics["groups/rounds"] = len(drawn.has_signal()) // settings.rollout.prompts_per_step
    if not are_told_apart(settings.data):
        return metrics
    for label in dict.fromkeys(labels):
        episodes = [episode for episode in drawn.episodes if episode.source == label]
        own: Metrics = {"episodes": len(episodes)}
        if episodes:
            own_tasks = {number: tasks[number] for number, each in enumerate(labels) if each == label}
            own |= _of_tasks(settings, EpisodeBatch(episodes, drawn.group_size, drawn.shape), own_tasks)
        metrics |= {of_source(label, name): value for name, value in own.items()}
    return metrics


def _of_tasks(settings: config.Online, drawn: EpisodeBatch, tasks: dict[int, Task]) -> Metrics:
    """The metrics of episodes that belong to `tasks`, which has each task under its number."""
    scores = drawn.scores
    metrics: Metrics = {}
    rewarded = [number for number, task in tasks.items() if task.is_rewarded]
    if rewarded:
        metrics["reward/mean"] = mean(scores)
        metrics["reward/std"] = math.sqrt(mean(np.square(scores - mean(scores))))
        metrics["reward/unscored"] = sum(math.isnan(each.reward) for each in drawn.episodes if each.task in rewarded)
    metrics |= {f"reward/{name}": mean(values) for name, values in drawn.scores_by_name.items()}
    metrics |= {"completion/length": mean(drawn.lengths), "completion/finished": mean(drawn.finished)}
    if any(task.rollout.has_turns for task in tasks.values()):
        episodes = drawn.episodes
        metrics["episode/turns"] = mean([len(episode.turn_lengths) for episode in episodes])
        metrics["episode/failed"] = int(drawn.failed.sum())
        for reason, limit in _LIMITS.items():
            metrics[f"episode/ended_by_{limit}"] = mean([episode.stop_reason == reason for episode in episodes])
        metrics["sampler/appended_tokens"] = sum(branch["completion_mask"].count(False) for branch in drawn.branches)
        metrics |= {name: mean([episode.counts[name] for episode in episodes]) for name in _COUNTS}
    if any(task.rollout.agent for task in tasks.values()):
        metrics["episode/branches"] = len(drawn.branches) / len(drawn.episodes)
        for name in ("episode/unread_replies", "episode/withheld_calls"):
            metrics[name] = sum(episode.counts[name] for episode in drawn.episodes)
    if isinstance(settings, config.GRPO) and rewarded and drawn.group_size > 1:
        metrics["groups/no_signal"] = 1 - mean(drawn.has_signal())
    return metrics


def of_actor(metrics: Metrics) -> Metrics:
    """The core's metrics of an update, under their logged names."""
    return {_ELSEWHERE.get(name, f"actor/{name}"): value for name, value in metrics.items()}


def of_logprobs(
    settings: config.Online,
    step: int,
    batch: EpisodeBatch,
    old_logprobs: np.ndarray | None,
    reference_logprobs: np.ndarray | None,
    kl_coef: float,
) -> Metrics:
    """Compares the actor, as it was before the step, with the sampler and the reference."""
    old = batch.sampler_logprobs if old_logprobs is None else old_logprobs  # If nothing had a score.
    is_read = ~np.isnan(old)
    log_ratios = (old - batch.sampler_logprobs)[is_read] if is_read.any() else old
    gaps = np.abs(log_ratios)
    metrics = {
        "sampler/logprob_gap": float(gaps.mean()),
        "sampler/logprob_gap_p99": float(np.quantile(gaps, 0.99)),
        "sampler/logprob_gap_max": float(gaps.max()),
    }
    if settings.importance_correction:
        metrics["sampler/capped"] = mean(log_ratios > math.log(settings.importance_cap))
    if settings.rollout.groups_ahead:
        metrics["sampler/staleness"] = mean([step - 1 - min(e.versions) for e in batch.episodes if e.versions])
    if reference_logprobs is not None:
        kl = np.where(is_read, old, batch.sampler_logprobs) - reference_logprobs
        sums = np.where(batch.lengths > 0, batch.sums(kl), np.nan)  # An episode may fail before its first token.
        metrics |= {"kl/mean": mean(sums), "kl/coef": kl_coef}
        labels = np.array([episode.source for episode in batch.episodes])
        if are_told_apart(settings.data):
            for label in np.unique(labels):
                metrics[of_source(label, "kl/mean")] = mean(sums[labels == label])
    return metrics


def lines_of(batch: EpisodeBatch, advantages: np.ndarray, scored: np.ndarray) -> list[dict[str, Any]]:
    """The step's lines for `rollouts/`. It first sets each episode's `advantage` to the mean over its tokens."""
    means = np.where(scored, batch.sums(advantages) / np.maximum(batch.lengths, 1), np.nan)
    for episode, advantage in zip(batch.episodes, means.tolist(), strict=True):
        episode.advantage = advantage
    return [episode.as_line() for episode in batch.episodes]

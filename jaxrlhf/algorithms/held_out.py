"""An online stage's evaluation. Each figure is a mean over prompts, as the samples of one are not independent."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics, Outcome, mean, mean_with_error, with_each_source
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.errors import UserError, suggest
from jaxrlhf.log import logger
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.collector import Collector
from jaxrlhf.rollout.player import failures_of
from jaxrlhf.tracking.names import BROUGHT_REWARDS
from jaxrlhf.tracking.warnings import MISSING_COLUMN

_EPISODES_AT_A_TIME = 1024  # Bounds host memory.

ByPrompt = dict[str, np.ndarray]  # Each figure's value for each prompt.


def require_pass_reward(settings: config.Online, names: list[str]) -> None:
    name = settings.pass_reward
    if name and name not in names and name.rpartition("/")[0] not in names:
        raise UserError(f"pass_reward is {name!r}, but no reward has that name. {suggest(name, names)}")


def evaluate_episodes(
    settings: config.Online,
    datasets: Sequence[Dataset],
    collector: Collector,
    step: int,
    measure: Callable[[EpisodeBatch], dict[str, np.ndarray]],
) -> Outcome:
    """Samples and scores the held-out prompts. `measure` gives per-token arrays, which are summed over each episode."""
    prompts = itertools.chain.from_iterable(datasets)
    size = max(_EPISODES_AT_A_TIME // settings.eval_samples, 1)
    parts: list[ByPrompt] = []
    lines = []
    failures: list[str] = []
    while some := list(itertools.islice(prompts, size)):
        batch = collector.held_out(some, len(parts), len(parts) * size, step)
        sums = {name: batch.sums(values) for name, values in measure(batch).items()} if batch.size else {}
        parts.append(_by_prompt(settings, batch, sums))
        lines += [episode.as_line() for episode in batch.episodes]
        failures += failures_of(batch.episodes)
    collector.rewards.take_metrics()  # They must not count for the next step.
    found = _concatenated(parts)

    if failures:
        logger.warning(
            f"The environment or agent failed in {len(failures)} of the {len(lines)} episodes of the evaluation. They "
            f"count as not passed, and have no reward. {failures[0]}"
        )
    if settings.pass_reward and f"reward/{settings.pass_reward}" not in found:
        given = [name.removeprefix("reward/") for name in found if name.startswith("reward/")]
        hint = suggest(settings.pass_reward, given)
        logger.warning(f"There is no pass@k, as no held-out sample was scored by {settings.pass_reward!r}. {hint}")

    tasks = np.repeat([dataset.task for dataset in datasets], list(map(len, datasets)))

    def summarize(chosen: np.ndarray) -> Metrics:
        """The metrics of the chosen prompts, without the rewards that only other tasks have."""
        own = {name for task in set(tasks[chosen]) for name in collector.rewards.weights[task]}
        others = tuple(f"reward/{name}/" for name in collector.rewards.names if name not in own)
        values = {name: each[chosen] for name, each in found.items() if not f"{name}/".startswith(others)}
        if "teacher/kl" in values:
            values["teacher/kl"] = _per_token(values["teacher/kl"], values["length"])
        metrics: Metrics = {}
        for name, each in values.items():
            metrics |= mean_with_error(name, each)
        return metrics | {"count": int(chosen.sum())}

    labels = [dataset.label for dataset in datasets for _ in range(len(dataset))]
    metrics = with_each_source(settings.eval_data or settings.data, labels, summarize)
    if "unscored" in found:
        listed = [name for name in collector.rewards.names if name not in BROUGHT_REWARDS]
        _warn_of_unscored_sources(labels, found["unscored"], listed, metrics)
    return Outcome(metrics, lines)


def _concatenated(parts: list[ByPrompt]) -> ByPrompt:
    """Fills in NaN where a part lacks a figure, as a reward may not return the same keys every time."""
    found = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        found[name] = np.concatenate([part.get(name, np.full(len(part["length"]), np.nan)) for part in parts])
    return found


def _warn_of_unscored_sources(labels: list[str], unscored: np.ndarray, rewards: list[str], metrics: Metrics) -> None:
    """For each prompt, `labels` has its source and `unscored` has the share of its samples without a score."""
    for label in dict.fromkeys(labels):
        silent = [name for name in rewards if np.isnan(metrics.get(f"{label}/reward/{name}", 0))]
        if unscored[np.array(labels) == label].min() == 1:
            logger.warning(f"No reward has scored any sample of {label!r}, so it has no held-out score.")
        elif silent:
            logger.warning(f"The reward {silent[0]} has scored no held-out sample of {label!r}. {MISSING_COLUMN}")


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples hold a right one: 1 - C(n - c, k) / C(n, k) (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k) if samples >= k else math.nan


def _by_prompt(settings: config.Online, batch: EpisodeBatch, sums: dict[str, np.ndarray]) -> ByPrompt:
    """Each figure's mean over the samples of each prompt, and pass@k."""
    tasks = settings.tasks
    evaluated = tasks[len(settings.data) :] or tasks
    has_rewards = any(task.is_rewarded for task in evaluated)
    measured = {"reward": batch.scores} if has_rewards else {}
    measured |= {f"reward/{name}": values for name, values in batch.scores_by_name.items()}
    judged = measured.get(f"reward/{settings.pass_reward}" if settings.pass_reward else "reward")
    measured |= {"length": batch.lengths, **sums}
    if any(task.rollout.has_turns for task in evaluated):
        measured["turns"] = np.array([len(episode.turn_lengths) for episode in batch.episodes])
        measured["failed"] = batch.failed
    if has_rewards:
        is_rewarded = np.array([task.is_rewarded for task in tasks])[[episode.task for episode in batch.episodes]]
        measured["unscored"] = np.isnan(batch.scores) & ~batch.failed & is_rewarded
    found = {name: np.array(list(map(mean, batch.by_group(values)))) for name, values in measured.items()}
    samples = settings.eval_samples
    if samples > 1 and (judged is not None or batch.failed.any()):
        # A failed episode counts as scored, and as not passed.
        groups = batch.by_group(np.where(batch.failed, -np.inf, np.nan if judged is None else judged))
        scored_counts = (~np.isnan(groups)).sum(1)
        right_counts = (groups >= settings.pass_threshold).sum(1)
        counts = list(zip(scored_counts, right_counts, strict=True))
        powers_of_two = [1 << power for power in range(samples.bit_length())]
        for k in sorted({samples, *powers_of_two}):
            found[f"pass@{k}"] = np.array([pass_at_k(scored, right, k) for scored, right in counts])
    return found


def _per_token(sums: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Values whose mean is the ratio of the totals, and whose standard error is that ratio's (the delta method)."""
    ratio = sums.sum() / lengths.sum()
    return ratio + (sums - ratio * lengths) / lengths.mean()

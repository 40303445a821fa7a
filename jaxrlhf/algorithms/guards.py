"""Stops an online run whose episodes keep failing, or get no scores."""

import collections
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.errors import RunError
from jaxrlhf.log import logger
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.player import failures_of

# How many such steps in a row end the run.
_MOST_FAILED_STEPS = 3
_MOST_UNSCORED_STEPS = 10
_FEW_STEPS = 3  # A source that is unscored in fewer steps, and in under half of the run's, gets only a warning.


class Guards:
    """Its counts are in the run's `counters`, so they survive a resume. `weights` has each task's reward weights."""

    def __init__(
        self, settings: config.Online, data: StageData, weights: list[dict[str, float]], counters: dict[str, Any]
    ) -> None:
        self._settings = settings
        self._steps = settings.total_steps
        self._data = data
        self._weights = weights
        self._counters = counters
        rollouts = [task.rollout for task in settings.trained_tasks]
        # For each task with turns, the first task that has the same rollout settings. Such tasks are counted together.
        self._played_as = {task: rollouts.index(each) for task, each in enumerate(rollouts) if each.has_turns}

    def require_working_environments(self, step: int, drawn: EpisodeBatch) -> None:
        """Raises if an environment or agent keeps failing. Each is judged alone, as other tasks would hide that."""
        by_first = collections.defaultdict(list)
        for episode in drawn.episodes:
            if episode.task in self._played_as:
                by_first[self._played_as[episode.task]].append(episode)
        for first, episodes in by_first.items():
            failures = failures_of(episodes)
            count = f"{len(failures)} of the {len(episodes)} episodes of step {step}"
            if len(self._data.train) > 1:
                count += f" from {' and '.join(sorted({repr(episode.source) for episode in episodes}))}"
            culprit = "agent" if self._settings.tasks[first].rollout.agent else "environment"
            counter = f"failing_steps_in_a_row {first}" if first else "failing_steps_in_a_row"
            have_most_failed = 2 * len(failures) > len(episodes)
            in_a_row = self._counters.get(counter, 0) + 1 if have_most_failed else 0
            self._counters[counter] = in_a_row
            if in_a_row >= min(_MOST_FAILED_STEPS, self._steps) or not drawn.lengths.any():
                raise RunError(f"The {culprit} keeps failing, now in {count}. {failures[0]}")
            if failures:
                logger.warning(f"{count} get no score, as their {culprit} failed. {failures[0]}")

    def require_progress(self, step: int, batch: EpisodeBatch, has_failed: bool) -> None:
        """Raises after several steps in a row with nothing to train on, and sooner if a reward `has_failed`."""
        settings = self._settings
        is_unscored = settings.learns_from_rewards and np.isnan(batch.scores).all()
        lacking = "has got a score"
        cause = None
        if is_unscored and has_failed:
            cause = "A reward keeps failing, as the warnings show"
        elif is_unscored and not isinstance(settings, config.Distill):
            cause = "The rewards gave None or NaN"
        elif settings.mask_unfinished and not batch.finished.any():
            lacking = "has finished"
            cause = "mask_unfinished leaves nothing to train on: raise rollout.max_new_tokens"
        in_a_row = self._counters.get("unscored_steps_in_a_row", 0) + 1 if cause else 0
        self._counters["unscored_steps_in_a_row"] = in_a_row
        limit = _MOST_FAILED_STEPS if has_failed else _MOST_UNSCORED_STEPS
        if in_a_row >= min(limit, self._steps):
            raise RunError(f"No sample {lacking} in steps {step - in_a_row + 1} to {step}. {cause}.")

    def require_scored_sources(self, step: int, drawn: EpisodeBatch) -> None:
        """Raises if a source has never had a score, which the other sources' scores would hide."""
        sources = np.array([episode.source for episode in drawn.episodes])
        scored = {*self._counters.get("scored_sources", ()), *sources[~np.isnan(drawn.scores)].tolist()}
        waiting = collections.Counter(self._counters.get("unscored_steps_by_source", {}))
        waiting.update(set(sources.tolist()))
        unscored = {source: waiting[source] for source in sorted(waiting) if source not in scored}
        self._counters["scored_sources"] = sorted(scored)
        self._counters["unscored_steps_by_source"] = unscored
        for source, steps in unscored.items():
            if steps < _MOST_UNSCORED_STEPS and step < self._steps:
                continue
            facts = (
                f"No sample of the source {source!r} was scored in the {steps} step(s) that drew from it. "
                f"{self._why_unscored(source, drawn)}"
            )
            if steps >= min(_FEW_STEPS, self._steps / 2):
                raise RunError(facts)
            logger.warning(facts)  # A rare source's few rows may be unusual, which is no reason to end the run.

    def _why_unscored(self, source: str, drawn: EpisodeBatch) -> str:
        own = [episode for episode in drawn.episodes if episode.source == source]
        if own and all(episode.stop_reason == "error" for episode in own):
            return f"Its environment or agent fails. {failures_of(own)[0]}"
        datasets = [rows for rows in self._data.train if rows.label == source]
        rewards = [name for rows in datasets for name, weight in self._weights[rows.task].items() if weight]
        columns = [name for rows in datasets for name in rows.column_names]
        named = " and ".join(dict.fromkeys(rewards))
        return (
            f"The reward {named} gave None or NaN, or failed. Check that the source has the columns "
            f"that it reads: it has {', '.join(dict.fromkeys(columns)) or 'none'} beside the prompt."
        )

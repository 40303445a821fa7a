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

_MOST_FAILED_STEPS, _MOST_UNSCORED_STEPS = 3, 10  # In a row, without any score.
_FEW_STEPS = 3  # A source that was drawn from in fewer has not shown that it never gets a score.


class Guards:
    """Its counts are among the run's `counters`, so a resume keeps them. `weights` are each task's rewards'."""

    def __init__(
        self, settings: config.Online, data: StageData, weights: list[dict[str, float]], counters: dict[str, Any]
    ) -> None:
        self._settings = settings
        self._steps = settings.total_steps
        self._data = data
        self._weights = weights
        self._counters = counters
        rollouts = [task.rollout for task in settings.trained_tasks]
        # For each task with turns, the first that is played alike.
        self._played_as = {task: rollouts.index(each) for task, each in enumerate(rollouts) if each.has_turns}

    def require_working_environments(self, step: int, drawn: EpisodeBatch) -> None:
        """Each is judged by its own episodes, in the steps that have any, as other tasks would hide its failures."""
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
            in_a_row = self._counters.get(counter, 0) + 1 if 2 * len(failures) > len(episodes) else 0
            self._counters[counter] = in_a_row
            if in_a_row >= min(_MOST_FAILED_STEPS, self._steps) or not drawn.lengths.any():
                raise RunError(f"The {culprit} keeps failing, now in {count}. {failures[0]}")
            if failures:
                logger.warning(f"{count} get no score, as their {culprit} failed. {failures[0]}")

    def require_progress(self, step: int, batch: EpisodeBatch, has_failed: bool) -> None:
        """A few batches may teach nothing. A reward that keeps failing is given less time."""
        settings, scored = self._settings, ~np.isnan(batch.scores)
        lacking, cause = "has got a score", None
        if (
            settings.learns_from_rewards
            and not scored.any()
            and (has_failed or not isinstance(settings, config.Distill))
        ):
            cause = "A reward keeps failing, as the warnings show" if has_failed else "The rewards gave None or NaN"
        elif settings.mask_unfinished and not batch.finished.any():
            lacking, cause = "has finished", "mask_unfinished leaves nothing to train on: raise rollout.max_new_tokens"
        empty = self._counters.get("unscored_steps_in_a_row", 0) + 1 if cause else 0
        self._counters["unscored_steps_in_a_row"] = empty
        if empty >= min(_MOST_FAILED_STEPS if has_failed else _MOST_UNSCORED_STEPS, self._steps):
            raise RunError(f"No sample {lacking} in steps {step - empty + 1} to {step}. {cause}.")

    def require_scored_sources(self, step: int, drawn: EpisodeBatch) -> None:
        """The other sources' scores would hide one that has never had any."""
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
            logger.warning(facts)  # A rare source's few rows may be odd ones, which must not cost a run its export.

    def _why_unscored(self, source: str, drawn: EpisodeBatch) -> str:
        own = [episode for episode in drawn.episodes if episode.source == source]
        if own and all(episode.stop_reason == "error" for episode in own):
            return f"Its environment or agent fails. {failures_of(own)[0]}"
        datasets = [rows for rows in self._data.train if rows.label == source]
        rewards = {name: None for rows in datasets for name, weight in self._weights[rows.task].items() if weight}
        columns = [name for rows in datasets for name in rows.column_names]
        return (
            f"The reward {' and '.join(rewards)} gave None or NaN, or failed. Check that the source has the columns "
            f"that it reads: it has {', '.join(dict.fromkeys(columns)) or 'none'} beside the prompt."
        )

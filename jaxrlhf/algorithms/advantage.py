"""Advantages without a critic: calls the function that a config names, and checks a user's own."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.objectives import advantages
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime import hosts
from jaxrlhf.user_code import accepted_keywords, exception_in_words, function_name

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "grpo": advantages.grpo,
    "dr_grpo": advantages.dr_grpo,
    "rloo": advantages.rloo,
    "gdpo": advantages.gdpo,
    "reinforce++": advantages.reinforce_plus_plus,
}
_KEYWORDS = ("rewards", "rewards_by_name", "weights", "lengths", "step", "token_rewards", "mask")


class GroupAdvantage:
    def __init__(self, settings: config.GRPO, weights: dict[str, float]) -> None:
        chosen, self._weights = settings.advantage, weights
        self._fn, self._is_users = (chosen, True) if callable(chosen) else (_BUILT_IN[chosen], False)
        self._title = f"The advantage function {function_name(self._fn)}"
        self._keywords = accepted_keywords(self._fn, _KEYWORDS, self._title)

    def __call__(self, step: int, batch: EpisodeBatch, rewards: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """From a grid of rewards to one of advantages, which are 0 outside the tokens that are `scored`."""
        mask = batch.by_group(scored)
        given = {
            "rewards": batch.by_group(np.where(scored.any(1), rewards.sum(1), np.nan)),
            "rewards_by_name": {name: batch.by_group(values) for name, values in batch.scores_by_name.items()},
            "weights": self._weights,
            "lengths": batch.by_group(batch.lengths),
            "step": step,
            "token_rewards": batch.by_group(rewards),
            "mask": mask,
        }
        keywords = {name: given[name] for name in self._keywords}
        # On one host, so that a function with randomness or state cannot part them.
        found = (
            hosts.on_leader(lambda: self._checked(keywords, mask).tolist()) if self._is_users else self._fn(**keywords)
        )
        return np.where(mask, np.atleast_3d(np.asarray(found, np.float32)), 0).reshape(scored.shape)

    def _checked(self, keywords: dict[str, Any], mask: np.ndarray) -> np.ndarray:
        try:
            found = np.asarray(self._fn(**copy.deepcopy(keywords)), float)
        except Exception as error:
            raise RunError(f"{self._title} raised {exception_in_words(error)}.") from error
        if found.shape not in (mask.shape[:2], mask.shape):
            raise UserError(
                f"{self._title} must give [groups, samples], {mask.shape[:2]}, not the shape {found.shape}."
            )
        is_bad = mask & ~(np.abs(np.atleast_3d(found)) <= np.finfo(np.float32).max)
        if is_bad.any():
            group = np.argwhere(is_bad)[0, 0]
            rewards = f" to the rewards {keywords['rewards'][group].tolist()}" if "rewards" in keywords else ""
            raise RunError(
                f"{self._title} gave a value that is not finite in group {group}{rewards}. Equal rewards have no "
                "deviation to divide by, and a sample without a score is NaN."
            )
        return found

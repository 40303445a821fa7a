"""A user's own `advantage` function: its keywords, and the checks of its result."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.shaping import Shaped
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime import hosts
from jaxrlhf.user_code import accepted_keywords, exception_in_words, function_name

_KEYWORDS = (
    "rewards",
    "rewards_by_name",
    "weights",
    "lengths",
    "step",
    "token_rewards",
    "mask",
    "turn_rewards",
    "turns",
    "sources",
)

TaskWeights = list[dict[str, float]]  # For each training task, its rewards' weights by name.


def rewards_by_name(batch: EpisodeBatch, weights: TaskWeights) -> dict[str, np.ndarray]:
    """Each reward's scores as [groups, samples]. They are all NaN if the step drew from none of its sources."""
    absent = dict.fromkeys(itertools.chain(*weights), np.full(len(batch.episodes), np.nan))
    return {name: batch.by_group(scores.copy()) for name, scores in (absent | batch.scores_by_name).items()}


def weights_by_name(batch: EpisodeBatch, weights: TaskWeights) -> dict[str, Any]:
    """Each reward's weight: a number, or [groups, 1] if the sources that have the reward weigh it differently."""
    found: dict[str, Any] = {}
    for name in dict.fromkeys(itertools.chain(*weights)):
        distinct = {own[name] for own in weights if name in own}
        by_episode = np.array([weights[episode.task].get(name, 0.0) for episode in batch.episodes])
        found[name] = distinct.pop() if len(distinct) == 1 else batch.by_group(by_episode)[:, :1]
    return found


class OwnAdvantage:
    def __init__(self, fn: Callable[..., Any], rollout: config.Rollout, weights: TaskWeights) -> None:
        self._fn = fn
        self._weights = weights
        self._most_tokens = rollout.sampled_tokens
        self._most_turns = rollout.max_turns if rollout.has_turns else 1
        self._title = f"The advantage function {function_name(fn)}"
        self._keywords = accepted_keywords(fn, _KEYWORDS, self._title)

    def __call__(self, step: int, batch: EpisodeBatch, shaped: Shaped, rewards: np.ndarray) -> np.ndarray:
        """Each token's advantage. The function runs on one host, so all hosts agree even if it is random."""
        found = hosts.on_leader(lambda: self._checked(step, batch, shaped, rewards).tolist())
        advantages = np.asarray(found, np.float32)
        return batch.per_token(advantages.ravel()) if advantages.ndim == 2 else advantages

    def _checked(self, step: int, batch: EpisodeBatch, shaped: Shaped, rewards: np.ndarray) -> np.ndarray:
        """Calls the function and checks its result: [groups, samples] or [tokens], with 0 where there is no score."""
        keywords = self._arguments(step, batch, shaped, rewards)
        try:
            found = np.asarray(self._fn(**keywords), float)
        except Exception as error:
            raise RunError(f"{self._title} raised {exception_in_words(error)}.") from error
        if found.shape == rewards.shape:
            found = np.where(batch.by_group(shaped.scored), found, 0)
            largest = np.abs(found)
        elif found.shape == (*rewards.shape, self._most_tokens):
            lengths = np.where(shaped.scored, batch.lengths, 0)
            rows = [row[:length] for row, length in zip(found.reshape(len(lengths), -1), lengths, strict=True)]
            largest = batch.by_group(np.array([np.abs(row).max(initial=0) for row in rows]))
            found = batch.at(batch.per_token(shaped.scored), np.concatenate(rows))
        else:
            raise UserError(f"{self._title} must give [groups, samples], {rewards.shape}, not the shape {found.shape}.")
        is_sound = (largest <= np.finfo(np.float32).max).all(1)
        if not is_sound.all():
            group = is_sound.argmin()
            raise RunError(
                f"{self._title} gave a value that is not finite in group {group} to the rewards "
                f"{rewards[group].tolist()}. Equal rewards have a standard deviation of 0, and a sample without a "
                "score is NaN."
            )
        return found

    def _arguments(self, step: int, batch: EpisodeBatch, shaped: Shaped, rewards: np.ndarray) -> dict[str, Any]:
        """Copies of the arguments that the function takes. The others are not made, as padded arrays may be large."""

        def padded(rows: Sequence[Any], width: int, fill: Any) -> np.ndarray:
            grid = np.full((len(rows), width), fill)
            for own, row in zip(grid, rows, strict=True):
                own[: len(row)] = row
            return batch.by_group(grid)

        episodes = batch.episodes
        tokens = self._most_tokens
        makers: dict[str, Callable[[], Any]] = {
            "rewards": rewards.copy,
            "rewards_by_name": lambda: rewards_by_name(batch, self._weights),
            "weights": lambda: weights_by_name(batch, self._weights),
            "lengths": batch.by_group(batch.lengths).copy,
            "step": lambda: step,
            "token_rewards": lambda: padded(batch.split(shaped.rewards), tokens, 0.0),
            "mask": lambda: padded(batch.split(batch.per_token(shaped.scored)), tokens, False),
            "turn_rewards": lambda: padded([episode.turn_rewards for episode in episodes], self._most_turns, 0.0),
            "turns": lambda: padded([_turn_of_each_token(episode.turn_lengths) for episode in episodes], tokens, -1),
            "sources": lambda: np.array([episode.source for episode in episodes[:: batch.group_size]]),
        }
        return {name: makers[name]() for name in self._keywords}


def _turn_of_each_token(turn_lengths: list[int]) -> np.ndarray:
    return np.repeat(np.arange(len(turn_lengths)), turn_lengths)

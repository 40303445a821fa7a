"""Turns each episode's score into a reward for each token, using the rewards' running moments and the KL penalty."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics
from jaxrlhf.objectives.kl import adapted_coefficient, kl_estimate
from jaxrlhf.objectives.shaping import OUTLIER_DEVIATIONS, Moments, overlong_share
from jaxrlhf.rollout.batch import EpisodeBatch


class Shaped(NamedTuple):
    """The result of reward shaping."""

    rewards: np.ndarray  # [tokens]
    scored: np.ndarray  # [episodes]: a mask. An episode without a score is left out of baselines, whitening and losses.
    scores: np.ndarray  # [episodes]: the shaped score, which is the last token's reward before the KL penalty.
    moments: Moments  # The running moments, with this step's scores included.
    metrics: Metrics


class RewardShaping:
    """It keeps the KL coefficient's factor and the rewards' moments in a trainer's `counters`."""

    def __init__(self, settings: config.Online, counters: dict[str, Any]) -> None:
        self._settings = settings
        self._counters = counters
        self._limits = np.array([task.rollout.sampled_tokens for task in settings.tasks])
        counters |= {"kl_factor": 1.0, "reward_moments": list(Moments())}

    @property
    def kl_coef(self) -> float:
        return self._settings.kl.coef * self._counters["kl_factor"]

    def shape(self, batch: EpisodeBatch, logprobs: np.ndarray, reference: np.ndarray | None) -> Shaped:
        """Normalises, clips and penalises each score, and makes it the reward of its episode's last token.

        With KL in the reward, each token's KL penalty is then subtracted from its reward.
        """
        settings = self._settings
        metrics: Metrics = {}
        scores = batch.scores if settings.learns_from_rewards else np.zeros(len(batch.episodes))
        scored = (batch.lengths > 0) & ~np.isnan(scores)
        moments = Moments(*self._counters["reward_moments"])
        outliers = moments.outliers(scores)
        moments = moments.including(scores[~outliers])
        if settings.normalize_rewards:
            scores = np.where(outliers, np.sign(scores) * OUTLIER_DEVIATIONS, moments.standardize(scores))
            metrics = {"normalization/std": math.sqrt(moments.variance), "normalization/outliers": int(outliers.sum())}
        if settings.reward_clip is not None:
            scores = np.clip(scores, -settings.reward_clip, settings.reward_clip)
        limits = self._limits[[episode.task for episode in batch.episodes]]
        overlong = overlong_share(batch.lengths, limits, settings.overlong_tokens)
        scores = scores - settings.unfinished_penalty * ~batch.finished - settings.overlong_penalty * overlong
        rewards = batch.at(batch.ends[scored] - 1, scores[scored])
        if settings.kl_in_reward:
            kl = kl_estimate(logprobs, reference, settings.kl_estimator)
            rewards -= self.kl_coef * batch.per_token(scored) * kl
        return Shaped(rewards, scored, np.where(scored, scores, 0), moments, metrics)

    def credited_to_turns(self, batch: EpisodeBatch, shaped: Shaped) -> np.ndarray:
        """The rewards, with what each earlier turn earned moved from the episode's last token to that turn's last.

        The turns' running total is scaled and clipped as a score is. So what is moved depends only on the past, the
        returns keep their bounds, and each episode keeps its sum.
        """
        settings = self._settings
        bound = settings.reward_clip or math.inf
        scale = 1.0
        if settings.normalize_rewards:
            scale = shaped.moments.deviation
            bound = min(bound, OUTLIER_DEVIATIONS)  # Equal scores have no deviation, though their turns may differ.
        rewards = shaped.rewards.copy()
        for episode, own, is_scored in zip(batch.episodes, batch.split(rewards), shaped.scored, strict=True):
            if is_scored and any(episode.turn_rewards[:-1]):
                totals = np.clip(np.cumsum(episode.turn_rewards[:-1]) / scale, -bound, bound)
                turn_ends = np.cumsum(episode.turn_lengths[:-1]) - 1
                own[turn_ends] += np.diff(totals, prepend=0)
                own[-1] -= totals[-1]
        return rewards

    def keep_moments(self, shaped: Shaped) -> None:
        self._counters["reward_moments"] = list(shaped.moments)

    def adapt_kl_coef(self, measured_kl: float, samples: int) -> None:
        kl = self._settings.kl
        assert kl.target
        factor = self._counters["kl_factor"]
        self._counters["kl_factor"] = adapted_coefficient(factor, measured_kl, kl.target, samples / kl.horizon)

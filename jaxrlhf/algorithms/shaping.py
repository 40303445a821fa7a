"""From each episode's score to each token's reward, with the running figures that this depends on."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics
from jaxrlhf.objectives.kl import adapted_coefficient, kl_estimate
from jaxrlhf.objectives.shaping import OUTLIER_DEVIATIONS, Moments, overlong_share
from jaxrlhf.rollout.batch import EpisodeBatch


class Shaped(NamedTuple):
    rewards: np.ndarray  # [episodes, tokens]
    scored: np.ndarray  # [episodes, tokens]: an episode without a score is left out of every mean, baseline and loss.
    moments: Moments
    metrics: Metrics


class RewardShaping:
    """Its state is in a trainer's `counters`."""

    def __init__(self, settings: config.Online, counters: dict[str, Any]) -> None:
        self._settings, self._counters = settings, counters
        counters |= {"kl_factor": 1.0, "reward_moments": list(Moments())}

    @property
    def kl_coef(self) -> float:
        return self._settings.kl.coef * self._counters["kl_factor"]

    def __call__(self, batch: EpisodeBatch) -> Shaped:
        """The score, shaped, goes to the last token. KL in the reward is taken from each."""
        settings, metrics = self._settings, {}
        scores = batch.scores if settings.learns_from_rewards else np.zeros(len(batch.episodes))
        scored = batch.mask & ~np.isnan(scores)[:, None]
        moments = Moments(*self._counters["reward_moments"])
        outliers = moments.outliers(scores)
        moments = moments.including(scores[~outliers])
        if settings.normalize_rewards:
            scores = np.where(outliers, np.sign(scores) * OUTLIER_DEVIATIONS, moments.standardize(scores))
            metrics = {"normalization/std": math.sqrt(moments.variance), "normalization/outliers": int(outliers.sum())}
        if settings.reward_clip is not None:
            scores = np.clip(scores, -settings.reward_clip, settings.reward_clip)
        overlong = overlong_share(batch.lengths, batch.width, settings.overlong_tokens)
        scores = scores - settings.unfinished_penalty * ~batch.finished - settings.overlong_penalty * overlong
        rewards = np.zeros(scored.shape)
        rewards[np.arange(len(scores)), batch.lengths - 1] = np.where(scored[:, 0], scores, 0)
        if settings.kl_in_reward:
            logprobs = batch.sampler_logprobs if batch.old_logprobs is None else batch.old_logprobs
            kl = kl_estimate(logprobs, batch.reference_logprobs, settings.kl_estimator)
            rewards -= self.kl_coef * scored * kl
        return Shaped(rewards, scored, moments, metrics)

    def adapt(self, shaped: Shaped, metrics: Metrics) -> None:
        """After a step whose updates were all made."""
        kl, counters = self._settings.kl, self._counters
        counters["reward_moments"] = list(shaped.moments)
        if kl.target is not None:
            share = len(shaped.rewards) / kl.horizon
            counters["kl_factor"] = adapted_coefficient(counters["kl_factor"], metrics["kl/mean"], kl.target, share)

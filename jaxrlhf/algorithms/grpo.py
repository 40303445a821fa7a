"""GRPO (Shao et al., 2024) and its relatives: without a critic, each completion is judged against the others."""

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.advantage import OwnAdvantage, rewards_by_name, weights_by_name
from jaxrlhf.algorithms.minibatches import minibatches_of
from jaxrlhf.algorithms.online import Experience, OnlineTrainer
from jaxrlhf.algorithms.trainer import DataChoices, Outcome
from jaxrlhf.objectives.advantages import dr_grpo, gdpo, grpo, reinforce_plus_plus, rloo
from jaxrlhf.runtime.context import Context

_FROM_GROUPS = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


class GRPOTrainer(OnlineTrainer):
    _settings: config.GRPO

    def __init__(self, settings: config.GRPO, context: Context, began_with: DataChoices) -> None:
        super().__init__(settings, context, began_with)
        self._weights = self.collector.rewards.weights[: len(settings.data)]
        if callable(settings.advantage):
            self.own_advantage = OwnAdvantage(settings.advantage, self._settings.widest_rollout, self._weights)

    def step(self, step: int) -> Outcome:
        experience = self.collect(step)
        advantages = self.advantages(step, experience)
        minibatches = minibatches_of(self._settings, step, experience.batch, experience.shaped.scored)
        return self.update_actor(step, experience, advantages, minibatches)

    def advantages(self, step: int, experience: Experience) -> np.ndarray:
        """Each token's advantage, which is 0 in an episode without a score."""
        batch = experience.batch
        shaped = experience.shaped
        kind = self._settings.advantage
        if kind == "reinforce++":
            return reinforce_plus_plus(batch.split(shaped.rewards), batch.per_token(shaped.scored))
        rewards = batch.by_group(np.where(shaped.scored, batch.sums(shaped.rewards), np.nan))
        if callable(kind):
            return self.own_advantage(step, batch, shaped, rewards)
        if kind == "gdpo":
            advantages = gdpo(rewards, rewards_by_name(batch, self._weights), weights_by_name(batch, self._weights))
        else:
            advantages = np.asarray(_FROM_GROUPS[kind](rewards))
        return batch.per_token(np.where(shaped.scored, advantages.ravel(), 0))

"""PPO (Schulman et al., 2017), as InstructGPT uses it (Ouyang et al., 2022)."""

import dataclasses
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.minibatches import Minibatch, minibatches_of
from jaxrlhf.algorithms.online import OnlineTrainer
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Outcome, averaged
from jaxrlhf.core.critic import Critic, Estimates
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.objectives.advantages import whiten
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime.context import Context


class PPOTrainer(OnlineTrainer):
    _settings: config.PPO

    def __init__(self, settings: config.PPO, context: Context, began_with: DataChoices) -> None:
        super().__init__(settings, context, began_with, warmup_steps=settings.critic_warmup_steps)

    def step(self, step: int) -> Outcome:
        experience = self.collect(step)
        batch, shaped = experience.batch, experience.shaped
        rewards = shaped.rewards
        if self._settings.credit_turns is not False:
            rewards = self.shaping.credited_to_turns(batch, shaped)
        rewards = rewards + _at_other_branches(batch, shaped.scores)
        minibatches = minibatches_of(self._settings, step, batch, shaped.scored)

        with self._meter.phase("critic"):
            estimates, metrics = self._update_critic(step, batch, rewards, minibatches)
        is_scored = batch.per_token(shaped.scored)
        advantages = whiten(estimates.advantages, is_scored)
        if minibatches:
            metrics["critic/explained_variance"] = _explained_variance(estimates, is_scored)

        outcome = self.update_actor(step, experience, advantages, minibatches)
        return Outcome(outcome.metrics | metrics, outcome.samples)

    def chosen_settings(self) -> dict[str, Any]:
        return super().chosen_settings() | {"credit_turns": self._settings.credit_turns is not False}

    def _update_critic(
        self, step: int, batch: EpisodeBatch, rewards: np.ndarray, minibatches: list[Minibatch]
    ) -> tuple[Estimates, Metrics]:
        """Gives the estimates from before the updates. A single update finds them in its own pass."""
        if not minibatches:
            return Estimates(np.zeros(batch.size), np.zeros(batch.size)), {}
        old = None if self._settings.updates_once else self.critic.estimate(batch, rewards)
        updates = []
        for chosen, weights in minibatches:
            loss, estimates = self.critic.forward_backward(
                batch, rewards, batch.per_token(weights), old_values=old.values if old else None, chosen=chosen
            )
            updates.append({"loss": loss, **self.critic.optim_step(step)})
        return old or estimates, {f"critic/{name}": value for name, value in averaged(updates).items()}

    def _add_models(self, longest: int) -> None:
        settings = self._settings
        model = _open_critic(settings.critic, self.actor.model, longest)
        rate = settings.usual_critic_rate
        objective = settings.gamma, settings.gae_lambda, settings.value_clip
        self.critic = Critic(model, self.shape, *objective, usual_rate=rate, total_steps=self.steps)
        self.train_states["critic"] = self.critic.train_state
        self.programs += self.critic.programs
        if not settings.updates_once:
            self.programs += self.critic.read.programs


def _open_critic(options: config.Critic, actor: Pretrained, longest: int) -> Pretrained:
    if options.path is None:
        shared = ("path", "base", "revision", "tokenizer", "trust_remote_code", "resize_embeddings")
        options = dataclasses.replace(options, **{name: getattr(actor.options, name) for name in shared})
        folder = actor.folder.first_layers(options.num_layers)
    else:
        folder = open_model(options)
        folder.require_vocabulary_of(actor.folder, "critic")
    folder.require_positions(longest, "The longest prompt plus rollout.max_new_tokens")
    return Pretrained("critic", folder, options, actor.context, head=options.head, trained=True, longest=longest)


def _at_other_branches(batch: EpisodeBatch, scores: np.ndarray) -> np.ndarray:
    """The critic reads each of an agent's branches apart, so each must end in the score, as the last one does."""
    rewards = batch.is_last * batch.per_token(scores)
    rewards[batch.ends[batch.lengths > 0] - 1] = 0
    return rewards


def _explained_variance(estimates: Estimates, mask: np.ndarray) -> float:
    errors = estimates.advantages[mask]
    spread = (estimates.values[mask] + errors).var()
    return float(1 - errors.var() / spread) if spread else np.nan

"""PPO (Schulman et al., 2017), as InstructGPT uses it (Ouyang et al., 2022)."""

import dataclasses
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.minibatches import Minibatch, minibatches_of
from jaxrlhf.algorithms.online import OnlineTrainer
from jaxrlhf.algorithms.shaping import Shaped
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Outcome, averaged
from jaxrlhf.core.critic import Critic, Estimates
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.objectives.advantages import whiten
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime.context import Context


class PPOTrainer(OnlineTrainer):
    """A step samples episodes, estimates their advantages with a critic, and updates the critic and then the actor."""

    _settings: config.PPO

    def __init__(self, settings: config.PPO, context: Context, began_with: DataChoices) -> None:
        super().__init__(settings, context, began_with, warmup_steps=settings.critic_warmup_steps)

    def step(self, step: int) -> Outcome:
        experience = self.collect(step)
        batch = experience.batch
        shaped = experience.shaped
        rewards = self._token_rewards(batch, shaped)
        minibatches = minibatches_of(self._settings, step, batch, shaped.scored)

        # GAE runs in the critic's pass, `Critic._loss`, on its values from before these updates.
        with self._meter.phase("critic"):
            estimates, metrics = self._estimate_and_update_critic(step, batch, rewards, minibatches)
        is_scored = batch.per_token(shaped.scored)
        advantages = whiten(estimates.advantages, is_scored)
        if minibatches:
            metrics["critic/explained_variance"] = _explained_variance(estimates, is_scored)

        outcome = self.update_actor(step, experience, advantages, minibatches)
        return Outcome(outcome.metrics | metrics, outcome.samples)

    def chosen_settings(self) -> dict[str, Any]:
        return super().chosen_settings() | {"credit_turns": self._settings.credit_turns is not False}

    def _token_rewards(self, batch: EpisodeBatch, shaped: Shaped) -> np.ndarray:
        """[tokens]: the rewards for GAE. They differ from `shaped.rewards` only with several turns or branches."""
        rewards = shaped.rewards
        if self._settings.credit_turns is not False:
            rewards = self.shaping.credited_to_turns(batch, shaped)
        return rewards + _at_other_branches(batch, shaped.scores)

    def _estimate_and_update_critic(
        self, step: int, batch: EpisodeBatch, rewards: np.ndarray, minibatches: list[Minibatch]
    ) -> tuple[Estimates, Metrics]:
        """Updates the critic once for each minibatch. Returns its estimates from before that, and its metrics."""
        if not minibatches:
            return Estimates(np.zeros(batch.size), np.zeros(batch.size)), {}
        # A single update's own pass runs on the old weights, so the old estimates need no pass before it.
        old = None if self._settings.updates_once else self.critic.estimate(batch, rewards)
        old_values = None if old is None else old.values
        updates = []
        for chosen, token_weight in minibatches:
            loss, estimates = self.critic.forward_backward(
                batch, rewards, batch.per_token(token_weight), old_values=old_values, chosen=chosen
            )
            applied = self.critic.optim_step(step)
            updates.append({"loss": loss, **applied})
        metrics = {f"critic/{name}": value for name, value in averaged(updates).items()}
        return (estimates if old is None else old), metrics

    def _add_models(self, longest: int) -> None:
        settings = self._settings
        model = _open_critic(settings.critic, self.actor.model, longest)
        self.critic = Critic(
            model,
            self.shape,
            gamma=settings.gamma,
            lam=settings.gae_lambda,
            value_clip=settings.value_clip,
            usual_rate=settings.usual_critic_rate,
            total_steps=self.steps,
        )
        self.train_states["critic"] = self.critic.train_state
        self.programs += self.critic.programs
        if not settings.updates_once:
            self.programs += self.critic.read.programs


def _open_critic(options: config.Critic, actor: Pretrained, longest: int) -> Pretrained:
    """Without a path of its own, the critic starts from the actor's files."""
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
    """[tokens]: an episode's score at the end of each of its branches, except the last, which has it already.

    The critic reads each of an agent's branches as a sequence of its own, so each must end in the score.
    """
    rewards = batch.is_branch_end * batch.per_token(scores)
    rewards[batch.ends[batch.lengths > 0] - 1] = 0
    return rewards


def _explained_variance(estimates: Estimates, mask: np.ndarray) -> float:
    """1 - Var(returns - values) / Var(returns), over the tokens in the mask."""
    errors = estimates.advantages[mask]
    returns = estimates.values[mask] + errors
    variance = returns.var()
    return float(1 - errors.var() / variance) if variance else np.nan

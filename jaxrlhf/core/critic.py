"""The critic's side of a PPO step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics, averaged
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.minibatches import Minibatch
from jaxrlhf.core.train_state import TrainState
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass, GradientPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.advantages import gae
from jaxrlhf.objectives.losses import clipped_value_loss
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime.context import Context


class Critic:
    """A token's value is read just before it, where the actor chose it, so both models take the same batches."""

    def __init__(
        self, settings: config.PPO, actor: Pretrained, shape: BatchShape, longest: int, context: Context
    ) -> None:
        self._settings, options = settings, settings.critic
        if options.path is None:
            shared = ("path", "base", "revision", "tokenizer", "trust_remote_code", "resize_embeddings")
            options = dataclasses.replace(options, **{name: getattr(actor.options, name) for name in shared})
            folder = actor.folder.first_layers(options.num_layers)
        else:
            folder = open_model(options)
            folder.require_vocabulary_of(actor.folder, "critic")
        folder.require_positions(longest, "The longest prompt plus rollout.max_new_tokens")
        self.model = Pretrained("critic", folder, options, context, head=options.head, trained=True, longest=longest)
        self.train_state = TrainState(self.model, settings.total_steps, settings.usual_critic_rate)
        network, self._meter = self.model.network, context.meter
        self._read: ForwardPass | None = None
        loss: Callable[..., PerTarget]
        if settings.updates_once:  # Its one pass comes before any change, so that finds the old values too.
            loss, inputs = self._loss_from_rewards, ("weight", "rewards", "is_last")
        else:
            self._read = ForwardPass("critic values", network, shape, _read_values, self._meter)
            loss, inputs = self._loss_from_returns, ("weight", "old_values", "returns")
        self._train = GradientPass(
            "critic gradient", network, shape, loss, self._meter, inputs, balance_coef=options.balance_coef
        )
        self.programs = [*self.train_state.programs, *self._train.programs]
        self.programs += self._read.programs if self._read else []

    def values_and_update(
        self, step: int, batch: EpisodeBatch, minibatches: Sequence[Minibatch], rewards: np.ndarray
    ) -> tuple[np.ndarray, Metrics]:
        """Trains the values towards their lambda-returns. Gives the values from before that, and the metrics."""
        with self._meter.phase("critic"):
            inputs, values = {"rewards": rewards, "is_last": batch.is_last}, np.zeros(rewards.shape, np.float32)
            if self._read and minibatches:
                values = self._read(self.model.weights, batch.packed)["values"]
                inputs = {"old_values": values, "returns": np.asarray(self._returns(values, batch.mask, **inputs))}
            updates = []
            for chosen, weight in minibatches:
                gradients = self.train_state.zero_gradients()
                found = self._train(self.model.weights, gradients, batch.pack_only(chosen), weight=weight, **inputs)
                values = values if self._read else found["values"]
                updates.append({"loss": found["loss"].sum(), **self.train_state.update(gradients, step)})
        return values, {f"critic/{name}": value for name, value in averaged(updates).items()}

    def _returns(self, values: Any, mask: Any, rewards: Any, is_last: Any) -> jax.Array:
        return values + gae(rewards, values, mask, is_last, self._settings.gamma, self._settings.gae_lambda)

    def _loss_from_rewards(
        self, model: Transformer, batch: Microbatch, weight: jax.Array, rewards: jax.Array, is_last: jax.Array
    ) -> PerTarget:
        old_values = jax.lax.stop_gradient(values := _read_values(model, batch)["values"])
        returns = self._returns(old_values, batch.target_mask, rewards, is_last > 0)
        loss = clipped_value_loss(values, old_values, returns, self._settings.value_clip)
        return {"loss": weight * loss, "values": values}

    def _loss_from_returns(
        self, model: Transformer, batch: Microbatch, weight: jax.Array, old_values: jax.Array, returns: jax.Array
    ) -> PerTarget:
        values = _read_values(model, batch)["values"]
        return {"loss": weight * clipped_value_loss(values, old_values, returns, self._settings.value_clip)}


def _read_values(model: Transformer, batch: Microbatch) -> PerTarget:
    return {"values": model.scores(batch)[..., 0]}

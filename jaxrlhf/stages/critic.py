"""The critic's side of a PPO step."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch, Packed
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass, GradientPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.advantages import gae
from jaxrlhf.objectives.losses import clipped_value_loss
from jaxrlhf.runtime.context import Context
from jaxrlhf.stages.actor import Minibatch
from jaxrlhf.stages.learner import Learner
from jaxrlhf.stages.trainer import Metrics, averaged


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
        self.model = Pretrained(
            "critic", folder, options, context, head=options.head, trained=True, longest=shape.row_length
        )
        self.learner = Learner(self.model, settings.steps)
        network, meter = self.model.network, context.meter
        inputs: tuple[str, ...] = ("weight", "rewards", "is_last")
        self._estimate = None
        if not settings.updates_once:
            self._estimate = ForwardPass("critic values", network, shape, self._values, meter, inputs[1:])
            inputs = ("weight", "values", "advantages")
        self._train = GradientPass("critic gradient", network, shape, self._loss, meter, inputs)
        self.programs = [*self.learner.programs, *self._train.programs]
        self.programs += self._estimate.programs if self._estimate else []

    def learn(
        self,
        step: int,
        packed: Packed,
        minibatches: Sequence[Minibatch],
        rewards: np.ndarray,
        is_last: np.ndarray,
        mask: np.ndarray,
    ) -> tuple[Metrics, np.ndarray]:
        """Gives the metrics, and the advantages under the values from before the update."""
        inputs = {"rewards": rewards, "is_last": is_last}
        if self._estimate:  # With one update a batch, the training pass finds the values itself.
            inputs = self._estimate(self.model.weights, packed, **inputs)
        updates = []
        for minibatch in minibatches:
            gradients = self.learner.zero_gradients()
            found = self._train(self.model.weights, gradients, minibatch.packed, weight=minibatch.weight, **inputs)
            updates.append({"loss": found["loss"].sum(), **self.learner.update(gradients, step)})
        before = inputs if self._estimate else found
        advantages, returns = before["advantages"], before["advantages"] + before["values"]
        explained = 1 - advantages[mask].var() / returns[mask].var() if returns[mask].var() else np.nan
        return averaged("critic/", updates) | {"critic/explained_variance": float(explained)}, advantages

    def _values(self, model: Transformer, batch: Microbatch, rewards: jax.Array, is_last: jax.Array) -> PerTarget:
        return self._with_advantages(model.scores(batch)[..., 0], batch, rewards, is_last)

    def _with_advantages(
        self, values: jax.Array, batch: Microbatch, rewards: jax.Array, is_last: jax.Array
    ) -> PerTarget:
        gamma, lam = self._settings.gamma, self._settings.gae_lambda
        return {"values": values, "advantages": gae(rewards, values, batch.target_mask, is_last > 0, gamma, lam)}

    def _loss(self, model: Transformer, batch: Microbatch, weight: jax.Array, **given: jax.Array) -> PerTarget:
        values = model.scores(batch)[..., 0]
        old = given if "values" in given else self._with_advantages(jax.lax.stop_gradient(values), batch, **given)
        loss = clipped_value_loss(values, old["values"], old["values"] + old["advantages"], self._settings.value_clip)
        return {"loss": weight * loss, **old}

"""A value model, and the advantages that it estimates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.trained import Trained
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass, GradientPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.advantages import gae
from jaxrlhf.objectives.losses import clipped_value_loss


class Estimates(NamedTuple):
    values: np.ndarray  # [tokens]
    advantages: np.ndarray  # [tokens], by GAE: what the lambda-returns have beyond the values.


class Critic(Trained):
    """A token's value is read just before it, where the actor chose it, so both models take the same batches.

    GAE runs inside the passes, whose shapes are fixed. `read` is the pass of `estimate`, which not every run needs.
    """

    def __init__(
        self,
        model: Pretrained,
        shape: BatchShape,
        *,
        usual_rate: float,
        total_steps: int | None = None,
        gamma: float,
        gae_lambda: float,
        value_clip: float | None,
    ) -> None:
        super().__init__(model, shape, usual_rate=usual_rate, total_steps=total_steps)
        self._discounts = gamma, gae_lambda
        self._value_clip = value_clip
        network, meter = model.network, model.context.meter
        self.read = ForwardPass("critic values", network, shape, self._estimates, meter, ("rewards", "is_last"))
        inputs = ("weight", "old_values", "rewards", "is_last")
        balance_coef = model.options.balance_coef
        self._train = GradientPass(
            "critic gradient", network, shape, self._loss, meter, inputs, balance_coef=balance_coef
        )
        self.programs += self._train.programs

    def estimate(self, batch: Batch, rewards: np.ndarray) -> Estimates:
        return Estimates(**self.read(self.model.weights, batch.packed(), rewards=rewards, is_last=_is_last(batch)))

    def forward_backward(
        self,
        batch: Batch,
        rewards: np.ndarray,
        weights: np.ndarray,
        *,
        old_values: np.ndarray | None = None,
        chosen: np.ndarray | None = None,
    ) -> tuple[float, Estimates]:
        """Adds the gradient of the values' error from the old values' lambda-returns. Gives that loss.

        Without `old_values`, the critic has not moved, and this pass finds them. The estimates are the old values'.
        """
        inputs = {"weight": weights, "rewards": rewards, "is_last": _is_last(batch)}
        old = np.nan if old_values is None else old_values
        found = self.add_gradient(self._train, batch.packed(chosen), old_values=old, **inputs)
        return float(found["loss"].sum()), Estimates(found["values"], found["advantages"])

    def _estimates(self, model: Transformer, batch: Microbatch, rewards: jax.Array, is_last: jax.Array) -> PerTarget:
        values = model.scores(batch)[..., 0]
        return {"values": values, "advantages": gae(rewards, values, batch.target_mask, is_last > 0, *self._discounts)}

    def _loss(
        self,
        model: Transformer,
        batch: Microbatch,
        weight: jax.Array,
        old_values: jax.Array,
        rewards: jax.Array,
        is_last: jax.Array,
    ) -> PerTarget:
        values = model.scores(batch)[..., 0]
        old_values = jnp.where(jnp.isnan(old_values), jax.lax.stop_gradient(values), old_values)
        advantages = gae(rewards, old_values, batch.target_mask, is_last > 0, *self._discounts)
        loss = clipped_value_loss(values, old_values, old_values + advantages, self._value_clip)
        return {"loss": weight * loss, "values": old_values, "advantages": advantages}


def _is_last(batch: Batch) -> np.ndarray:
    return batch.at(batch.ends[batch.lengths > 0] - 1, 1.0)

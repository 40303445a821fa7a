"""A value model, and the advantages that it estimates."""

from typing import Any, NamedTuple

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

_INPUTS = ("weight", "old_values", "rewards", "is_last")


class Estimates(NamedTuple):
    values: np.ndarray  # [tokens]
    advantages: np.ndarray  # [tokens], by GAE: the lambda-returns minus the values.


class Critic(Trained):
    """The value model in training. `training` has the keywords of `Trained`.

    A token's value is read at the position before it, where the actor chose it, so both models take the same batches.
    GAE runs inside the passes, whose shapes are fixed. `read` is the pass of `estimate`, which not every run needs.
    """

    def __init__(
        self, model: Pretrained, shape: BatchShape, gamma: float, lam: float, value_clip: float | None, **training: Any
    ) -> None:
        super().__init__(model, shape, **training)
        self._gamma = gamma
        self._lam = lam
        self._value_clip = value_clip
        arguments = (model.network, shape, self._loss, model.context.meter, _INPUTS)
        self.read = ForwardPass("critic values", *arguments)
        self._train = GradientPass("critic gradient", *arguments, balance_coef=model.options.balance_coef)
        self.programs += self._train.programs

    def estimate(self, batch: Batch, rewards: np.ndarray) -> Estimates:
        """The current values and their advantages, without a gradient."""
        inputs = _inputs(batch, rewards, loss_weights=0.0, old_values=None)
        found = self.read(self.model.weights, batch.packed(), **inputs)
        return Estimates(found["old_values"], found["advantages"])

    def forward_backward(
        self,
        batch: Batch,
        rewards: np.ndarray,
        loss_weights: np.ndarray,
        *,
        old_values: np.ndarray | None = None,
        chosen: np.ndarray | None = None,
    ) -> tuple[float, Estimates]:
        """Adds the gradient of the value loss, whose targets are the lambda-returns of the old values.

        Returns that loss, and the old values with their advantages. Without `old_values`, the critic has not been
        updated in this step, so this pass's own values are used.
        """
        inputs = _inputs(batch, rewards, loss_weights, old_values)
        found = self.add_gradient(self._train, batch.packed(chosen), **inputs)
        return float(found["loss"].sum()), Estimates(found["old_values"], found["advantages"])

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
        advantages = gae(rewards, old_values, batch.target_mask, is_last > 0, self._gamma, self._lam)
        returns = old_values + advantages
        loss = clipped_value_loss(values, old_values, returns, self._value_clip)
        return {"loss": weight * loss, "old_values": old_values, "advantages": advantages}


def _inputs(batch: Batch, rewards: np.ndarray, loss_weights: Any, old_values: np.ndarray | None) -> dict[str, Any]:
    old = np.nan if old_values is None else old_values
    return {"weight": loss_weights, "old_values": old, "rewards": rewards, "is_last": batch.is_branch_end}

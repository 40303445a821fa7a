"""A language model that learns from episodes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import read_logprobs
from jaxrlhf.core.policy_loss import Objective, PolicyLoss
from jaxrlhf.core.trained import Trained
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import REPLAYED, ForwardPass, GradientPass, PerTarget, load_imbalance
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import Truncation
from jaxrlhf.objectives.kl import kl_estimate, safe_ratio
from jaxrlhf.objectives.loss_inputs import LossInputs
from jaxrlhf.objectives.losses import importance_weights, sequence_means
from jaxrlhf.rollout.batch import EpisodeBatch

# Outputs of the loss that are given as means over the tokens.
_TOKEN_MEANS = ("entropy", "clip_fraction", "update_kl", "masked", "teacher_kl", "routing_mismatch")


class Backward(NamedTuple):
    metrics: dict[str, float]
    logprobs: np.ndarray  # [tokens], and NaN for the episodes that were left out.
    skipped_tokens: int  # Of the groups that were left out for having no advantage.


class Actor(Trained):
    """`temperature` and `truncation` hold for all its log-probabilities. `training` has the keywords of `Trained`."""

    def __init__(
        self,
        model: Pretrained,
        shape: BatchShape,
        *,
        temperature: float = 1.0,
        truncation: Truncation | None = None,
        replay_routing: bool = False,
        **training: Any,
    ) -> None:
        super().__init__(model, shape, **training)
        if replay_routing and not model.folder.architecture.expert_layers:
            raise UserError(f"rollout.replay_routing is for a mixture of experts, and {model.folder.name} has none.")
        self.distribution: dict[str, Any] = {"temperature": temperature, "truncation": truncation}
        self.skips_flat_groups = not model.options.balance_coef
        self._replayed = (REPLAYED,) if replay_routing else ()
        self._read: ForwardPass | None = None
        self._losses: dict[Objective, tuple[PolicyLoss, GradientPass]] = {}

    def declare_logprobs(self) -> ForwardPass:
        if self._read is None:
            read = functools.partial(read_logprobs, **self.distribution)
            meter = self.model.context.meter
            self._read = ForwardPass("actor logprobs", self.model.network, self.shape, read, meter, self._replayed)
            self.programs += self._read.programs
        return self._read

    def declare(self, objective: Objective) -> tuple[PolicyLoss, GradientPass]:
        """Checks the objective and adds its programs. Otherwise its first use does."""
        if objective not in self._losses:
            policy_loss = PolicyLoss(objective)
            inputs = ("weight", "advantages", "sampler_logprobs", "old_logprobs", *self._replayed)
            if objective.kl_in_loss or policy_loss.reads_reference:
                inputs += ("reference_logprobs", "kl_coef")
            train = GradientPass(
                "actor gradient",
                self.model.network,
                self.shape,
                functools.partial(self._loss, objective, policy_loss),
                self.model.context.meter,
                inputs,
                frozen={"teacher": objective.teacher.network} if objective.teacher else {},
                balance_coef=self.model.options.balance_coef,
            )
            self._losses[objective] = policy_loss, train
            self.programs += train.programs
        return self._losses[objective]

    def needs_reference(self, objective: Objective) -> bool:
        policy_loss, _ = self.declare(objective)
        return bool(objective.kl_in_loss) or policy_loss.reads_reference

    def logprobs(self, batch: EpisodeBatch) -> np.ndarray:
        return self.declare_logprobs()(self.model.weights, batch.packed(), **self._routing(batch))["logprobs"]

    def forward_backward(
        self,
        batch: EpisodeBatch,
        advantages: np.ndarray,
        weights: np.ndarray,
        objective: Objective,
        *,
        old_logprobs: np.ndarray | None = None,
        reference_logprobs: np.ndarray | None = None,
        kl_coef: float = 0.0,
        chosen: np.ndarray | None = None,
    ) -> Backward:
        """Adds the gradient of the weighted sum of the tokens' losses, over the episodes that a mask has `chosen`.

        Where `old_logprobs` is None or NaN, the actor has not moved since it sampled, and this pass finds them.
        """
        policy_loss, train = self.declare(objective)
        chosen = np.ones(len(batch.episodes), bool) if chosen is None else chosen
        kept = chosen
        if self.skips_flat_groups and not objective.needs_every_token:
            kept = chosen & _in_group_with_gradient(batch, advantages, weights)
        inputs: dict[str, Any] = {
            "weight": weights,
            "advantages": advantages,
            "sampler_logprobs": batch.sampler_logprobs,
            "old_logprobs": np.nan if old_logprobs is None else old_logprobs,
            **self._routing(batch),
        }
        if self.needs_reference(objective):
            inputs |= {"reference_logprobs": reference_logprobs, "kl_coef": kl_coef}
        if objective.teacher:
            inputs["teacher"] = objective.teacher.weights
        found = self.add_gradient(train, batch.packed(kept), **inputs)
        try:
            policy_loss.require_finite(found, advantages)
        except RunError:
            self.clear_gradient()
            raise

        is_read = batch.per_token(kept)
        counts = is_read & (weights > 0)
        metrics = {"loss": float(found["loss"].sum())}
        metrics |= {name: float(found[name][counts].mean()) for name in _TOKEN_MEANS if name in found}
        if imbalance := load_imbalance(found):
            metrics["load_imbalance"] = imbalance
        return Backward(metrics, np.where(is_read, found["logprobs"], np.nan), int(batch.lengths[chosen & ~kept].sum()))

    def _routing(self, batch: EpisodeBatch) -> dict[str, np.ndarray]:
        return {name: batch.routing(self.model.folder.architecture.routing_shape) for name in self._replayed}

    def _loss(
        self,
        objective: Objective,
        policy_loss: PolicyLoss,
        model: Transformer,
        batch: Microbatch,
        weight: jax.Array,
        advantages: jax.Array,
        sampler_logprobs: jax.Array,
        old_logprobs: jax.Array,
        reference_logprobs: Any = None,
        kl_coef: jax.Array | float = 0.0,
        teacher: Transformer | None = None,
    ) -> PerTarget:
        logprobs, entropy, teacher_kl = model.logprobs(batch, teacher=teacher, **self.distribution)
        old_logprobs = jnp.where(jnp.isnan(old_logprobs), jax.lax.stop_gradient(logprobs), old_logprobs)
        log_ratio = logprobs - old_logprobs
        anchor = old_logprobs
        if objective.ratio == "sequence":  # GSPO (Zheng et al., 2025): the sequence's ratio, and each token's gradient.
            anchor = jax.lax.stop_gradient(logprobs - _sequence_means(log_ratio, batch))

        inputs = LossInputs(logprobs, anchor, sampler_logprobs, reference_logprobs, advantages, entropy)
        found = policy_loss(inputs, counts=weight > 0)
        loss = found["loss"]
        if objective.importance_correction:
            importance = _importance(objective, old_logprobs - sampler_logprobs, batch)
            found |= {"masked": importance == 0} if objective.importance_mask else {}
            loss *= importance
        loss -= objective.entropy_coef * entropy
        if objective.kl_in_loss:
            kl = kl_estimate(logprobs, reference_logprobs, objective.kl_in_loss)
            loss += kl_coef * (kl * safe_ratio(log_ratio) if objective.kl_unbiased else kl)
        if teacher_kl is not None:
            found["teacher_kl"] = teacher_kl
            loss += objective.teacher_weight * teacher_kl
        update_kl = kl_estimate(old_logprobs, logprobs, "k3")
        return found | {"loss": weight * loss, "logprobs": logprobs, "entropy": entropy, "update_kl": update_kl}


def _in_group_with_gradient(batch: EpisodeBatch, advantages: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each episode. If no group has any, the first that has weight stays, so that the metrics are measured."""
    has_gradient = batch.by_group(batch.sums((weights != 0) & (advantages != 0))).sum(1) > 0
    if not has_gradient.any():
        has_gradient[batch.by_group(batch.sums(weights)).any(1).argmax()] = True
    return has_gradient.repeat(batch.group_size)


def _importance(objective: Objective, log_weights: jax.Array, batch: Microbatch) -> jax.Array:
    judged = {None: None, "token": log_weights, "sequence": _sequence_means(log_weights, batch)}
    bounds = objective.importance_cap, objective.importance_floor
    return importance_weights(log_weights, *bounds, judged[objective.importance_mask])


def _sequence_means(values: jax.Array, batch: Microbatch) -> jax.Array:
    return sequence_means(values, batch.target_sequences, batch.target_mask)

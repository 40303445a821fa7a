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

# Per-token outputs of the loss whose means become metrics.
_TOKEN_MEANS = ("entropy", "clip_fraction", "update_kl", "masked", "teacher_kl", "routing_mismatch")


class Backward(NamedTuple):
    """The result of `Actor.forward_backward`."""

    metrics: dict[str, float]
    logprobs: np.ndarray  # [tokens], and NaN for the episodes that were left out.
    skipped_tokens: int  # The number in the groups that were left out because all their advantages are 0.


class Actor(Trained):
    """The policy in training.

    `temperature` and `truncation` apply to all its log-probabilities. `training` has the keywords of `Trained`.
    """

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
        # A flat group is one whose advantages are all 0. The experts' balance loss would still give it a gradient.
        self.skips_flat_groups = not model.options.balance_coef
        self._replayed = (REPLAYED,) if replay_routing else ()
        self._read: ForwardPass | None = None
        self._losses: dict[Objective, tuple[PolicyLoss, GradientPass]] = {}

    def declare_logprobs(self) -> ForwardPass:
        """Returns the pass that `logprobs` runs. The first call adds its programs."""
        if self._read is None:
            read = functools.partial(read_logprobs, **self.distribution)
            meter = self.model.context.meter
            self._read = ForwardPass("actor logprobs", self.model.network, self.shape, read, meter, self._replayed)
            self.programs += self._read.programs
        return self._read

    def declare(self, objective: Objective) -> tuple[PolicyLoss, GradientPass]:
        """Returns the objective's policy loss and gradient pass. The first call checks it and adds its programs."""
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
        """[tokens]: the log-probability of each sampled token under the current weights."""
        read = self.declare_logprobs()
        return read(self.model.weights, batch.packed(), **self._routing(batch))["logprobs"]

    def forward_backward(
        self,
        batch: EpisodeBatch,
        advantages: np.ndarray,
        loss_weights: np.ndarray,
        objective: Objective,
        *,
        old_logprobs: np.ndarray | None = None,
        reference_logprobs: np.ndarray | None = None,
        kl_coef: float = 0.0,
        chosen: np.ndarray | None = None,
    ) -> Backward:
        """Adds the gradient of sum(loss_weights x loss) over the tokens of the episodes in the mask `chosen`.

        Where `old_logprobs` is None or NaN, the actor has not been updated in this step, so this pass's own are used.
        """
        policy_loss, train = self.declare(objective)
        if chosen is None:
            chosen = np.ones(len(batch.episodes), bool)
        kept = chosen
        if self.skips_flat_groups and not objective.needs_every_token:
            kept = chosen & _in_group_with_gradient(batch, advantages, loss_weights)
        inputs: dict[str, Any] = {
            "weight": loss_weights,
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
        has_loss = is_read & (loss_weights > 0)
        metrics = {"loss": float(found["loss"].sum())}
        metrics |= {name: float(found[name][has_loss].mean()) for name in _TOKEN_MEANS if name in found}
        imbalance = load_imbalance(found)
        if imbalance:
            metrics["load_imbalance"] = imbalance
        logprobs = np.where(is_read, found["logprobs"], np.nan)
        skipped_tokens = int(batch.lengths[chosen & ~kept].sum())
        return Backward(metrics, logprobs, skipped_tokens)

    def _routing(self, batch: EpisodeBatch) -> dict[str, np.ndarray]:
        """The input that sends each token through the experts that sampled it, or nothing without `replay_routing`."""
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
        """Each token's weighted loss in one microbatch, and the figures for its metrics.

        loss = importance x policy loss - entropy_coef x entropy + kl_coef x KL + teacher_weight x teacher's KL

        The KL term is there only with `kl_in_loss`. By default, PPO has KL in its rewards instead.
        """
        logprobs, entropy, teacher_kl = model.logprobs(batch, teacher=teacher, **self.distribution)
        old_logprobs = jnp.where(jnp.isnan(old_logprobs), jax.lax.stop_gradient(logprobs), old_logprobs)
        log_ratio = logprobs - old_logprobs
        log_denominator = old_logprobs  # Of the ratio in the policy loss.
        if objective.ratio == "sequence":  # GSPO (Zheng et al., 2025): the sequence's ratio, and each token's gradient.
            log_denominator = jax.lax.stop_gradient(logprobs - _sequence_means(log_ratio, batch))

        inputs = LossInputs(
            logprobs=logprobs,
            old_logprobs=log_denominator,
            sampler_logprobs=sampler_logprobs,
            reference_logprobs=reference_logprobs,
            advantages=advantages,
            entropy=entropy,
        )
        found = policy_loss(inputs, has_loss=weight > 0)
        loss = found["loss"]
        if objective.importance_correction:
            importance = _importance(objective, old_logprobs - sampler_logprobs, batch)
            if objective.importance_mask:
                found["masked"] = importance == 0
            loss *= importance
        loss -= objective.entropy_coef * entropy
        if objective.kl_in_loss:
            kl = kl_estimate(logprobs, reference_logprobs, objective.kl_in_loss)
            if objective.kl_unbiased:
                kl = kl * safe_ratio(log_ratio)
            loss += kl_coef * kl
        if teacher_kl is not None:
            found["teacher_kl"] = teacher_kl
            loss += objective.teacher_weight * teacher_kl
        update_kl = kl_estimate(old_logprobs, logprobs, "k3")
        return found | {"loss": weight * loss, "logprobs": logprobs, "entropy": entropy, "update_kl": update_kl}


def _in_group_with_gradient(batch: EpisodeBatch, advantages: np.ndarray, loss_weights: np.ndarray) -> np.ndarray:
    """[episodes]: whether the episode's group has a token whose weight and advantage are both nonzero.

    If no group has one, the first group with any weight is kept, so that the metrics are still measured.
    """
    tokens_with_gradient = batch.sums((loss_weights != 0) & (advantages != 0))
    has_gradient = batch.by_group(tokens_with_gradient).sum(1) > 0
    if not has_gradient.any():
        has_weight = batch.by_group(batch.sums(loss_weights)).any(1)
        has_gradient[has_weight.argmax()] = True
    return has_gradient.repeat(batch.group_size)


def _importance(objective: Objective, log_weights: jax.Array, batch: Microbatch) -> jax.Array:
    """Each token's weight that corrects for the difference between the sampler's probabilities and the actor's."""
    judged_by_mask = {None: None, "token": log_weights, "sequence": _sequence_means(log_weights, batch)}
    judged = judged_by_mask[objective.importance_mask]
    return importance_weights(log_weights, objective.importance_cap, objective.importance_floor, judged)


def _sequence_means(values: jax.Array, batch: Microbatch) -> jax.Array:
    return sequence_means(values, batch.target_sequences, batch.target_mask)

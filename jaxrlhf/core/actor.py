"""The actor's side of an online step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Metrics, averaged
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import read_logprobs
from jaxrlhf.core.minibatches import Minibatch
from jaxrlhf.core.policy_loss import PolicyLoss
from jaxrlhf.core.pretraining import Pretraining
from jaxrlhf.core.train_state import TrainState
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.errors import UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import REPLAYED, ForwardPass, GradientPass, Grids, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.kl import kl_estimate, safe_ratio
from jaxrlhf.objectives.loss_inputs import LossInputs
from jaxrlhf.objectives.losses import importance_weights, sequence_means
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime.context import Context

# Outputs of the loss that are logged as means over the tokens.
_METRICS = {
    **{name: f"actor/{name}" for name in ("entropy", "clip_fraction", "update_kl")},
    "masked": "sampler/masked",
    "teacher_kl": "teacher/kl",
    "routing_mismatch": "moe/routing_mismatch",
}


class Actor:
    def __init__(
        self,
        settings: config.Online,
        model: Pretrained,
        teacher: Pretrained | None,
        shape: BatchShape,
        texts: list[Dataset],
        context: Context,
    ) -> None:
        self._settings, self.model, self._meter = settings, model, context.meter
        self._waits = settings.critic_warmup_steps if isinstance(settings, config.PPO) else 0
        self.train_state = TrainState(
            model, settings.total_steps - self._waits, settings.usual_rate, settings.kl.reference_ema
        )
        self._policy_loss = PolicyLoss(settings)
        rollout = settings.rollout
        truncation = (rollout.top_k, rollout.top_p) if settings.trains_truncated else None
        self._distribution: dict[str, Any] = {"temperature": rollout.temperature, "truncation": truncation}
        self.read_logprobs = functools.partial(read_logprobs, **self._distribution)
        if rollout.replay_routing and not model.folder.architecture.expert_layers:
            raise UserError(f"rollout.replay_routing is for a mixture of experts, and {model.folder.name} has none.")
        replayed = (REPLAYED,) * rollout.replay_routing
        self.read = ForwardPass("actor logprobs", model.network, shape, self.read_logprobs, self._meter, replayed)

        self._teacher, self._kl_in_loss = teacher, settings.kl.coef > 0 and settings.kl_placement == "loss"
        self.reads_reference = self._kl_in_loss or self._policy_loss.reads_reference
        # Every other loss, and the limit on an update's KL, needs all tokens. A user's own loss may too.
        others = (
            self.reads_reference,
            teacher,
            settings.entropy_coef,
            settings.actor.balance_coef,
            settings.max_update_kl,
        )
        self.skips_flat_groups = not (any(others) or callable(settings.policy_loss))
        self._inputs: tuple[str, ...] = ("weight", "advantages", "sampler_logprobs", *replayed)
        self._inputs += ("old_logprobs",) * (not settings.updates_once)
        self._inputs += ("reference_logprobs",) * self.reads_reference + ("kl_coef",) * self._kl_in_loss
        frozen = {"teacher": teacher.network} if teacher else {}
        arguments = (model.network, shape, self._loss, self._meter, self._inputs, frozen)
        self._train = GradientPass("actor gradient", *arguments, balance_coef=settings.actor.balance_coef)
        self.compare = ForwardPass("teacher KL", model.network, shape, self._teacher_kl, self._meter, (), frozen)
        self._pretraining = Pretraining(settings, model, texts, context) if settings.pretrain else None
        self.programs = [*self.train_state.programs, *self._train.programs]
        self.programs += self._pretraining.train.programs if self._pretraining else []

    def trains_at(self, step: int) -> bool:
        return step > self._waits

    def logprobs(self, batch: EpisodeBatch) -> np.ndarray:
        return self.read(self.model.weights, batch.packed, **self._replayed(batch))["logprobs"]

    def teacher_kl(self, batch: EpisodeBatch) -> np.ndarray:
        assert self._teacher
        return self.compare(self.model.weights, batch.packed, teacher=self._teacher.weights)["teacher_kl"]

    def update(
        self,
        step: int,
        batch: EpisodeBatch,
        minibatches: Sequence[Minibatch],
        advantages: np.ndarray,
        kl_coef: float,
        counters: dict[str, Any],
    ) -> Metrics:
        """A single update also fills in `batch.old_logprobs`, as its pass comes before any change."""
        if not (minibatches and self.trains_at(step)):
            return {"actor/updates": 0} if self.trains_at(step) else {}
        given = {"advantages": advantages, "kl_coef": kl_coef, "sampler_logprobs": batch.sampler_logprobs}
        given |= {"old_logprobs": batch.old_logprobs, "reference_logprobs": batch.reference_logprobs}
        inputs = {name: value for name, value in given.items() if name in self._inputs} | self._replayed(batch)
        inputs |= {"teacher": self._teacher.weights} if self._teacher else {}
        limit, updates, skipped = self._settings.max_update_kl, list[Metrics](), 0
        skipped_before = self.train_state.skipped_updates
        with self._meter.phase("actor"):
            for minibatch in minibatches:
                chosen, weight = self._with_gradient(batch, minibatch, advantages)
                skipped += int(batch.lengths[minibatch.chosen & ~chosen].sum())
                gradients = self.train_state.zero_gradients()
                found = self._train(self.model.weights, gradients, batch.pack_only(chosen), weight=weight, **inputs)
                self._policy_loss.require_finite(found, advantages)
                metrics = {"actor/loss": found["loss"].sum(), **_token_means(found, weight)}
                if limit is not None and updates and metrics["actor/update_kl"] > limit:
                    break
                if self._pretraining:
                    metrics["pretrain/loss"] = self._pretraining.add_gradient(gradients, counters)
                applied = self.train_state.update(gradients, step - self._waits)
                updates.append(metrics | {f"actor/{name}": value for name, value in applied.items()})
            has_changed = len(updates) > self.train_state.skipped_updates - skipped_before
            if self.train_state.reference and has_changed:
                self.train_state.reference.follow()
        if self._settings.updates_once:
            others = batch.sampler_logprobs if batch.old_logprobs is None else batch.old_logprobs
            batch.is_read = chosen if batch.old_logprobs is None else None
            batch.old_logprobs = np.where(chosen[:, None], found["logprobs"], others)
        counts = {"actor/updates": len(updates), "perf/skipped_tokens": skipped}
        return averaged(updates) | counts | self._train.take_metrics()

    def _with_gradient(self, batch: EpisodeBatch, minibatch: Minibatch, advantages: np.ndarray) -> Minibatch:
        """Leaves out the groups whose advantages are all 0. The others keep their weights, and so the gradient."""
        if not self.skips_flat_groups:
            return minibatch
        weights = minibatch.weight.reshape(-1, batch.group_size * batch.width)  # A row for each group.
        has_signal = np.count_nonzero(weights * advantages.reshape(weights.shape), axis=1) > 0
        if not has_signal.any():  # One stays, for the entropy and the gap to the sampler.
            has_signal[weights.any(1).argmax()] = True
        chosen = minibatch.chosen & has_signal.repeat(batch.group_size)
        return Minibatch(chosen, minibatch.weight * chosen[:, None])

    def _replayed(self, batch: EpisodeBatch) -> dict[str, np.ndarray]:
        is_on, shape = self._settings.rollout.replay_routing, self.model.folder.architecture.routing_shape
        return {REPLAYED: batch.routing(shape)} if is_on else {}

    def _loss(
        self,
        model: Transformer,
        batch: Microbatch,
        weight: jax.Array,
        advantages: jax.Array,
        sampler_logprobs: jax.Array,
        old_logprobs: jax.Array | None = None,
        reference_logprobs: Any = None,
        kl_coef: jax.Array | float = 0.0,
        teacher: Transformer | None = None,
    ) -> PerTarget:
        settings = self._settings
        logprobs, entropy, teacher_kl = model.logprobs(batch, teacher=teacher, **self._distribution)
        if old_logprobs is None:  # With one update a batch, the actor has not moved since it sampled.
            old_logprobs = jax.lax.stop_gradient(logprobs)
        log_ratio, anchor = logprobs - old_logprobs, old_logprobs
        if settings.ratio == "sequence":  # GSPO (Zheng et al., 2025): the sequence's ratio, and each token's gradient.
            anchor = jax.lax.stop_gradient(logprobs - _sequence_means(log_ratio, batch))

        inputs = LossInputs(logprobs, anchor, sampler_logprobs, reference_logprobs, advantages, entropy)
        found = self._policy_loss(inputs, counts=weight > 0)
        loss = found["loss"]
        if settings.importance_correction:
            importance = self._importance(old_logprobs - sampler_logprobs, batch)
            found |= {"masked": importance == 0} if settings.importance_mask else {}
            loss *= importance
        loss -= settings.entropy_coef * entropy
        if self._kl_in_loss:
            kl = kl_estimate(logprobs, reference_logprobs, settings.kl_estimator)
            loss += kl_coef * (kl * safe_ratio(log_ratio) if settings.kl.unbiased else kl)
        if isinstance(settings, config.Distill) and teacher_kl is not None:
            found["teacher_kl"] = teacher_kl
            loss += settings.teacher_weight * teacher_kl
        update_kl = kl_estimate(old_logprobs, logprobs, "k3")
        return found | {"loss": weight * loss, "logprobs": logprobs, "entropy": entropy, "update_kl": update_kl}

    def _importance(self, log_weights: jax.Array, batch: Microbatch) -> jax.Array:
        settings = self._settings
        judged = {None: None, "token": log_weights, "sequence": _sequence_means(log_weights, batch)}
        bounds = settings.importance_cap, settings.importance_floor
        return importance_weights(log_weights, *bounds, judged[settings.importance_mask])

    def _teacher_kl(self, model: Transformer, batch: Microbatch, teacher: Transformer) -> PerTarget:
        teacher_kl = model.logprobs(batch, self._settings.rollout.temperature, teacher=teacher).teacher_kl
        assert teacher_kl is not None
        return {"teacher_kl": teacher_kl}


def _sequence_means(values: jax.Array, batch: Microbatch) -> jax.Array:
    return sequence_means(values, batch.target_sequences, batch.target_mask)


def _token_means(found: Grids, weight: np.ndarray) -> Metrics:
    return {metric: float(found[name][weight > 0].mean()) for name, metric in _METRICS.items() if name in found}

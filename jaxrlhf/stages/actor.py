"""The actor's side of an online step."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Microbatch, Packed
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.order import Stream
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.models.passes import ForwardPass, GradientPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.kl import kl_estimate
from jaxrlhf.objectives.losses import clipped_policy_loss, importance_weights, sequence_log_ratio
from jaxrlhf.runtime.context import Context
from jaxrlhf.stages.language import language_loss, pack_demonstrations, read_logprobs
from jaxrlhf.stages.learner import Learner
from jaxrlhf.stages.trainer import Metrics, averaged


class Minibatch(NamedTuple):
    """The samples of one optimiser update."""

    packed: Packed
    weight: np.ndarray  # [samples, max_new_tokens]: each token's share of the loss, and 0 outside the minibatch.


class Actor:
    def __init__(
        self, settings: config.Online, model: Pretrained, shape: BatchShape, texts: list[Dataset], context: Context
    ) -> None:
        self._settings, self.model = settings, model
        self._waits = settings.critic_warmup_steps if isinstance(settings, config.PPO) else 0
        self.learner = Learner(model, settings.steps - self._waits)
        read = functools.partial(read_logprobs, temperature=settings.rollout.temperature)
        self.read = ForwardPass("actor logprobs", model.network, shape, read, context.meter)
        inputs: tuple[str, ...] = ("weight", "advantages")
        inputs += () if settings.updates_once else ("old_logprobs",)
        inputs += ("reference_logprobs", "kl_coef") if settings.kl.coef and settings.kl_placement == "loss" else ()
        inputs += ("sampler_logprobs",) if settings.corrects_for_sampler else ()
        self._inputs = inputs
        self._train = GradientPass("actor gradient", model.network, shape, self._loss, context.meter, inputs)
        self._pretraining = _Pretraining(settings, model, texts, context) if settings.pretrain else None
        self.programs = [*self.learner.programs, *self._train.programs]
        self.programs += self._pretraining.train.programs if self._pretraining else []

    def trains_at(self, step: int) -> bool:
        return step > self._waits

    def logprobs(self, packed: Packed) -> np.ndarray:
        return self.read(self.model.weights, packed)["logprobs"]

    def learn(
        self, step: int, minibatches: Sequence[Minibatch], counters: dict[str, Any], **inputs: Any
    ) -> tuple[Metrics, np.ndarray]:
        """Gives the metrics, and the log-probabilities that the first update saw."""
        limit, seen = self._settings.max_update_kl, []
        updates: list[Metrics] = []
        inputs = {name: value for name, value in inputs.items() if name in self._inputs}
        for packed, weight in minibatches:
            gradients = self.learner.zero_gradients()
            found = self._train(self.model.weights, gradients, packed, weight=weight, **inputs)
            seen.append(found["logprobs"])
            means = {name: float(found[name][weight > 0].mean()) for name in ("entropy", "clip_fraction", "update_kl")}
            if limit is not None and updates and means["update_kl"] > limit:
                break
            if self._pretraining:
                means["pretrain"] = self._pretraining.add_gradient(gradients, counters)
            updates.append({"loss": found["loss"].sum(), **means, **self.learner.update(gradients, step - self._waits)})
        metrics = averaged("actor/", updates) | {"actor/updates": len(updates)}
        if self._pretraining:
            metrics["pretrain/loss"] = metrics.pop("actor/pretrain")
        return metrics, seen[0]

    def _loss(
        self, model: Transformer, batch: Microbatch, weight: jax.Array, advantages: jax.Array, **given: Any
    ) -> PerTarget:
        settings = self._settings
        logprobs, entropy = model.logprobs(batch, settings.rollout.temperature)
        # With one update a batch, the actor has not moved since it sampled: its own values are the old ones.
        old_logprobs = given.get("old_logprobs", jax.lax.stop_gradient(logprobs))
        log_ratio = logprobs - old_logprobs
        if settings.ratio == "sequence":
            log_ratio = sequence_log_ratio(log_ratio, batch.target_sequences, batch.target_mask)
        loss, clipped = clipped_policy_loss(
            log_ratio, advantages, settings.clip_low, settings.clip_high, settings.dual_clip
        )
        if "sampler_logprobs" in given:
            loss *= importance_weights(old_logprobs, given["sampler_logprobs"], settings.importance_cap)
        loss -= settings.entropy_coef * entropy
        if "kl_coef" in given:
            loss += given["kl_coef"] * kl_estimate(logprobs, given["reference_logprobs"], settings.kl_estimator)
        return {
            "loss": weight * loss,
            "logprobs": logprobs,
            "entropy": entropy,
            "clip_fraction": clipped,
            "update_kl": kl_estimate(old_logprobs, logprobs, "k3"),
        }


class _Pretraining:
    """The language-model loss on rows of its own (PPO-ptx, Ouyang et al., 2022)."""

    def __init__(self, settings: config.Online, model: Pretrained, texts: list[Dataset], context: Context) -> None:
        assert settings.pretrain
        self._options, self._model = settings.pretrain, model
        weights, names = zip(*((source.weight, source.path) for source in self._options.data), strict=True)
        self._stream = Stream(texts, weights, seed=settings.seed, mixing=settings.mixing, names=names)
        lengths = context.lengths(texts, self._options.max_tokens)
        model.folder.require_positions(Lengths.of(texts).longest, "The longest pretraining row (pretrain.max_tokens)")
        shape = context.batch_shape(
            lengths.longest, batch_tokens=lengths.ample(self._options.batch_size), typical=lengths.mean
        )
        self.train = GradientPass(
            "pretraining gradient", model.network, shape, language_loss, context.meter, ("weight",)
        )

    def add_gradient(self, gradients: Weights, counters: dict[str, Any]) -> float:
        """Gives the mean loss a token, before its weight."""
        examples = self._stream.take(counters["pretrain_rows"], self._options.batch_size)
        counters["pretrain_rows"] += len(examples)
        packed = pack_demonstrations(examples, self.train.shape)
        found = self.train(self._model.weights, gradients, packed, weight=self._options.weight / packed.target_count)
        return float(found["loss"].sum()) / self._options.weight

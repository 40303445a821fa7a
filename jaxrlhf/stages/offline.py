"""The steps of SFT, reward training and DPO."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Microbatch, Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.examples import Pair, Tokens
from jaxrlhf.data.order import Epochs
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.heads import HeadKind
from jaxrlhf.models.passes import ForwardPass, GradientPass, Grids, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import preference_loss, ranking_loss, sum_by_sequence
from jaxrlhf.runtime.context import Context
from jaxrlhf.stages.language import language_loss, pack_demonstrations, read_logprobs
from jaxrlhf.stages.learner import Learner
from jaxrlhf.stages.trainer import Outcome, Trainer, mean, mean_with_error, open_reference

_EVALUATION_EXAMPLES = 1024  # At a time, which bounds host memory.


class OfflineTrainer(Trainer):
    """One update for each batch of examples. A subclass says how they are packed, and what their loss is."""

    _head: HeadKind = "language"
    _inputs: tuple[str, ...] = ("weight",)

    def __init__(self, settings: config.Offline, context: Context) -> None:
        self._meter, folder = context.meter, open_model(settings.model)
        self.data = load_stage_data(settings, folder.tokenizer, folder.vocab_size)
        self._epochs = Epochs(self.data.train, batch_size=settings.batch_size, seed=settings.seed)
        self.steps = settings.steps or math.ceil(settings.epochs * self._epochs.steps_per_epoch)
        datasets = [*self.data.train, *self.data.held_out]
        self._lengths, self._needed_positions = (
            context.lengths(datasets, settings.max_tokens),
            Lengths.of(datasets).longest,
        )
        longest = self._lengths.longest
        folder.require_positions(self._needed_positions, "The longest example within max_tokens")
        self.model = Pretrained(
            "model", folder, settings.model, context, head=self._head, trained=True, longest=longest
        )
        self._learner = Learner(self.model, self.steps)
        self._shape = self._batch_shape(settings, context)
        arguments = (self.model.network, self._shape, self._loss, context.meter, self._inputs)
        self._train, self._measure = GradientPass("gradient", *arguments), ForwardPass("evaluation", *arguments)
        self.learners, self.frozen_models, self.counters = {"actor": self._learner}, [], {}
        self.programs = [*self._learner.programs, *self._train.programs]
        self.programs += self._measure.programs if self.data.held_out else []

    def step(self, step: int) -> Outcome:
        packed, inputs, count = self._prepare(self._epochs.batch(step - 1))
        self._meter.tokens += sum(int((part.batch.segment_ids > 0).sum()) for part in packed.microbatches)
        with self._meter.phase("update"):
            gradients = self._learner.zero_gradients()
            found = self._train(self.model.weights, gradients, packed, **inputs | {"weight": inputs["weight"] / count})
            metrics = {"loss": float(found["loss"].sum()), **self._learner.update(gradients, step)}
        metrics |= {name: mean(values) for name, values in self._per_example(found).items()}
        return Outcome(metrics | {"epoch": step / self._epochs.steps_per_epoch})

    def evaluate(self, step: int) -> Outcome:
        examples = itertools.chain.from_iterable(self.data.held_out)
        loss, total, parts = 0.0, 0, []
        while batch := list(itertools.islice(examples, _EVALUATION_EXAMPLES)):
            packed, inputs, count = self._prepare(batch)
            found = self._measure(self.model.weights, packed, **inputs)
            loss, total = loss + float(found["loss"].sum(dtype=float)), total + count
            parts.append(self._per_example(found))
        metrics = {"loss": loss / total, "count": sum(map(len, self.data.held_out))}
        for name in parts[0]:
            metrics |= mean_with_error(name, np.concatenate([part[name] for part in parts]))
        return Outcome(metrics)

    @abc.abstractmethod
    def _batch_shape(self, settings: config.Offline, context: Context) -> BatchShape: ...

    @abc.abstractmethod
    def _prepare(self, examples: Sequence[Any]) -> tuple[Packed, dict[str, Any], int]:
        """The packed examples, the loss's inputs with a "weight" of 1 for each term, and the number of terms."""

    @abc.abstractmethod
    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget: ...

    def _per_example(self, found: Grids) -> dict[str, np.ndarray]:
        return {}


class SFTTrainer(OfflineTrainer):
    def step(self, step: int) -> Outcome:
        return Outcome(super().step(step).metrics | {"uniform_loss": math.log(self.model.folder.vocab_size)})

    def _batch_shape(self, settings: config.Offline, context: Context) -> BatchShape:
        return context.batch_shape(
            self._lengths.longest, batch_tokens=self._lengths.ample(settings.batch_size), typical=self._lengths.mean
        )

    def _prepare(self, examples: Sequence[Tokens]) -> tuple[Packed, dict[str, Any], int]:
        packed = pack_demonstrations(examples, self._shape)
        return packed, {"weight": 1.0}, packed.target_count

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        return language_loss(model, batch, **inputs)


class PairTrainer(OfflineTrainer):
    """A pair stays in one shard and shares its prompt. Its loss stands at the chosen reply's first target."""

    def _batch_shape(self, settings: config.Offline, context: Context) -> BatchShape:
        lengths = self._lengths
        tokens = lengths.ample(settings.batch_size)
        return context.batch_shape(
            lengths.longest,
            batch_tokens=tokens,
            longest_group=lengths.longest_example,
            typical=lengths.mean / 2,
            reuse=1.3,
        )

    def _pack(self, sequences: list[TokenSequence]) -> tuple[Packed, np.ndarray]:
        packed = pack(sequences, consecutive(len(sequences), 2), self._shape, together=True)
        weight = np.zeros(packed.grid_shape)
        weight[::2, 0] = 1
        return packed, weight

    @staticmethod
    def _sides(values: jax.Array, batch: Microbatch) -> tuple[jax.Array, jax.Array]:
        """At each target, the sums of `values` over its pair's chosen reply and over its rejected one."""
        sums = sum_by_sequence(values, batch.target_sequences, batch.target_mask)
        chosen = batch.target_sequences // 2 * 2
        return jnp.take_along_axis(sums, chosen, axis=1), jnp.take_along_axis(sums, chosen + 1, axis=1)

    def _per_example(self, found: Grids) -> dict[str, np.ndarray]:
        chosen, rejected = found["chosen"][::2, 0].astype(float), found["rejected"][::2, 0].astype(float)
        accuracy = (np.sign(chosen - rejected) + 1) / 2  # A tie counts as half right.
        return {"accuracy": accuracy, "chosen_reward": chosen, "rejected_reward": rejected}


class RewardTrainer(PairTrainer):
    _head = "linear"
    _inputs = ("weight", "margin")

    def __init__(self, settings: config.RewardTraining, context: Context) -> None:
        self._center_coef = settings.center_coef
        super().__init__(settings, context)

    def _prepare(self, examples: Sequence[Pair]) -> tuple[Packed, dict[str, Any], int]:
        sides = [side.ids for pair in examples for side in (pair.chosen, pair.rejected)]
        packed, weight = self._pack([TokenSequence.reading(ids, len(ids) - 1) for ids in sides])
        return packed, {"weight": weight, "margin": np.repeat([pair.margin for pair in examples], 2)}, len(examples)

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        chosen, rejected = self._sides(model.scores(batch)[..., 0], batch)
        loss = ranking_loss(chosen, rejected, inputs["margin"], self._center_coef)
        return {"loss": inputs["weight"] * loss, "chosen": chosen, "rejected": rejected}


class DPOTrainer(PairTrainer):
    _inputs = ("weight", "reference_logprobs", "token_weight")

    def __init__(self, settings: config.DPO, context: Context) -> None:
        self._beta, self._kind = settings.beta, settings.loss
        super().__init__(settings, context)
        self._reference = open_reference(settings.reference, self.model, context, self._needed_positions)
        self._read_reference = ForwardPass(
            "reference", self._reference.network, self._shape, read_logprobs, self._meter
        )
        self.frozen_models.append(self._reference)
        self.programs += self._read_reference.programs

    def _prepare(self, examples: Sequence[Pair]) -> tuple[Packed, dict[str, Any], int]:
        sequences = [TokenSequence.predicting(side) for pair in examples for side in (pair.chosen, pair.rejected)]
        packed, weight = self._pack(sequences)
        with self._meter.phase("logprobs"):
            reference = self._read_reference(self._reference.weights, packed)["logprobs"]
        # IPO aims at a fixed gap, which only makes sense for a reply's mean log-probability. DPO takes the sum.
        token_weight = np.array([1 / len(sequence.labels) if self._kind == "ipo" else 1 for sequence in sequences])
        return packed, {"weight": weight, "reference_logprobs": reference, "token_weight": token_weight}, len(examples)

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        log_ratios = inputs["token_weight"] * (model.logprobs(batch)[0] - inputs["reference_logprobs"])
        chosen, rejected = self._sides(log_ratios, batch)
        loss = inputs["weight"] * preference_loss(chosen, rejected, self._beta, self._kind)
        return {"loss": loss, "chosen": self._beta * chosen, "rejected": self._beta * rejected}

"""The step and the evaluation that the offline stages share."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Outcome, Trainer, mean, mean_with_error, with_each_source
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.core.frozen import Frozen, open_reference
from jaxrlhf.core.trained import Trained
from jaxrlhf.data.dataset import sequences_of
from jaxrlhf.data.examples import Pair
from jaxrlhf.data.order import Epochs
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.heads import HeadKind
from jaxrlhf.models.passes import ForwardPass, GradientPass, Outputs, PerTarget, load_imbalance
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import sum_by_sequence
from jaxrlhf.runtime.context import Context

_EVALUATION_EXAMPLES = 1024  # At a time, which bounds host memory.
_EXAMPLES_TO_INSPECT = 1024  # Of each source, for the token that ends its turns.


class Prepared(NamedTuple):
    """Examples, made ready for the loss."""

    batch: Batch
    inputs: dict[str, Any]  # The loss's inputs. "weight" is each term's, before it is divided by the number of terms.
    terms: np.ndarray  # [examples]: how many terms each adds to the mean loss.


class OfflineTrainer(Trainer):
    """Makes one update for each batch. A subclass turns each example into a group of sequences, and has the loss."""

    _head: HeadKind = "language"
    _inputs: tuple[str, ...] = ("weight",)

    def __init__(self, settings: config.Offline, context: Context, began_with: DataChoices) -> None:
        self._meter = context.meter
        folder = open_model(settings.model)
        self.data = load_stage_data(settings, folder.tokenizer, folder.vocab_size, began_with=began_with)
        self._sources_held_out = settings.eval_data or settings.data
        self._epochs = Epochs(self.data.train, batch_size=settings.batch_size, seed=settings.seed)
        self.steps = settings.steps or math.ceil(settings.epochs * self._epochs.steps_per_epoch)
        datasets = [*self.data.train, *self.data.held_out]
        self._lengths = Lengths.of(datasets)
        longest = self._lengths.longest
        folder.require_positions(longest, "The longest example within max_tokens")
        self.model = Pretrained(
            "model", folder, settings.model, context, head=self._head, trained=True, longest=longest
        )
        shape = context.batch_shape(self._most_together(), self._lengths, settings.batch_size)
        self._trained = Trained(self.model, shape, usual_rate=settings.usual_rate, total_steps=self.steps)
        self._shape = self._trained.shape
        arguments = (self.model.network, self._shape, self._loss, context.meter, self._inputs)
        self._train = GradientPass("gradient", *arguments, balance_coef=settings.model.balance_coef)
        self._measure = ForwardPass("evaluation", *arguments)
        self.train_states = {"actor": self._trained.train_state}
        self.frozen_models = []
        self.counters = {}
        self.programs = [*self._trained.programs, *self._train.programs]
        if self.data.held_out:
            self.programs += self._measure.programs

    def step(self, step: int) -> Outcome:
        examples = self._epochs.batch(step - 1)
        batch, inputs, terms = self._prepare(examples)
        inputs["weight"] = inputs["weight"] / int(terms.sum())
        self._meter.tokens += int(batch.packed().spans[:, 1].sum())
        with self._meter.phase("update"):
            found = self._trained.add_gradient(self._train, batch.packed(), **inputs)
            metrics = {"loss": float(found["loss"].sum()), **self._trained.optim_step(step)}
        metrics |= {name: mean(values) for name, values in self._per_example(found, batch, examples).items()}
        imbalance = load_imbalance(found)
        if imbalance:
            metrics["moe/load_imbalance"] = imbalance
        return Outcome(metrics | {"epoch": step / self._epochs.steps_per_epoch})

    def evaluate(self, step: int) -> Outcome:
        parts = []
        held_out = itertools.chain.from_iterable(self.data.held_out)
        while examples := list(itertools.islice(held_out, _EVALUATION_EXAMPLES)):
            batch, inputs, terms = self._prepare(examples)
            found = self._measure(self.model.weights, batch.packed(), **inputs)
            losses = batch.by_group(batch.sums(found["loss"])).sum(1)
            parts.append({"loss": losses, "terms": terms, **self._per_example(found, batch, examples)})
        by_example = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        losses = by_example.pop("loss")
        terms = by_example.pop("terms")

        def summarize(chosen: np.ndarray) -> Metrics:
            metrics = {"loss": float(losses[chosen].sum() / terms[chosen].sum()), "count": int(chosen.sum())}
            for name, values in by_example.items():
                metrics |= mean_with_error(name, values[chosen])
            return metrics

        labels = [dataset.label for dataset in self.data.held_out for _ in range(len(dataset))]
        return Outcome(with_each_source(self._sources_held_out, labels, summarize) | self.data.overlap_metrics)

    def require_able_to_stop(self) -> None:
        examples = (example for rows in self.data.train for example in itertools.islice(rows, _EXAMPLES_TO_INSPECT))
        for token in self.model.folder.tokenizer.turn_end_ids():
            # Plain text does not end in the template's token.
            if self.model.cannot_learn(token) and any(token in ids for each in examples for ids in sequences_of(each)):
                self.model.refuse_untrained_stop(token)

    def _add_reference(self, given: config.Model | None, context: Context) -> None:
        model = open_reference(given, self.model, context, self._lengths.longest)
        self._shape = model.network.suited(self._shape)
        self._reference = Frozen(model, self._shape)
        self.frozen_models.append(model)
        self.programs += self._reference.programs

    def _reference_logprobs(self, batch: Batch) -> np.ndarray:
        with self._meter.phase("logprobs"):
            return self._reference.logprobs(batch)

    def _most_together(self) -> int:
        """The most tokens that must share a shard."""
        return self._lengths.longest_example

    @abc.abstractmethod
    def _prepare(self, examples: Sequence[Any]) -> Prepared: ...

    @abc.abstractmethod
    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget: ...

    def _per_example(self, found: Outputs, batch: Batch, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        return {}


class PairTrainer(OfflineTrainer):
    """A pair stays in one shard and shares its prompt. Its loss is placed at the chosen completion's first target."""

    def _paired(self, sequences: list[TokenSequence]) -> Prepared:
        batch = Batch(sequences, 2, self._shape, together=True)
        inputs = {"weight": batch.at(batch.starts[::2], 1.0)}
        return Prepared(batch, inputs, terms=np.ones(len(sequences) // 2, int))

    @staticmethod
    def _sides(values: jax.Array, batch: Microbatch) -> tuple[jax.Array, jax.Array]:
        """At each target, the sums of `values` over its pair's chosen completion and over its rejected one."""
        sums = sum_by_sequence(values, batch.target_sequences, batch.target_mask)
        chosen = batch.target_sequences // 2 * 2
        return jnp.take_along_axis(sums, chosen, axis=1), jnp.take_along_axis(sums, chosen + 1, axis=1)

    def _per_example(self, found: Outputs, batch: Batch, examples: Sequence[Pair]) -> dict[str, np.ndarray]:
        chosen = found["chosen"][batch.starts[::2]].astype(float)
        rejected = found["rejected"][batch.starts[::2]].astype(float)
        accuracy = (np.sign(chosen - rejected) + 1) / 2  # A tie counts as half right.
        return {"accuracy": accuracy, "chosen_reward": chosen, "rejected_reward": rejected}

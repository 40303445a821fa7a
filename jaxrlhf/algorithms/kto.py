"""KTO (Ethayarajh et al., 2024): learns from completions that are each marked as good or bad."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.offline import OfflineTrainer, Prepared
from jaxrlhf.algorithms.trainer import DataChoices
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.core.frozen import Frozen
from jaxrlhf.data.examples import Labelled, Tokens
from jaxrlhf.log import logger
from jaxrlhf.models.passes import Outputs, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import kto_loss, sum_by_sequence
from jaxrlhf.runtime.context import Context

_MOST_IMBALANCE = 1.5  # Between the two labels' total weights. The paper advises at most 4 / 3.


class KTOTrainer(OfflineTrainer):
    """A completion's whole loss is placed at its first target."""

    _inputs = ("weight", "desirable", "reference_logprobs", "reference_point")

    def __init__(self, settings: config.KTO, context: Context, began_with: DataChoices) -> None:
        self._settings = settings
        super().__init__(settings, context, began_with)
        self._add_reference(settings.reference, context)
        self._without_gradient = Frozen(self.model, self._shape, name="logprobs")
        self.programs += self._without_gradient.programs
        self._limit = min(settings.max_tokens, *(model.folder.architecture.max_positions for model in self.models))
        self._good_weight, self._bad_weight = self._label_weights()

    def chosen_settings(self) -> dict[str, Any]:
        weights = {"desirable_weight": self._good_weight, "undesirable_weight": self._bad_weight}
        return super().chosen_settings() | weights

    def _most_together(self) -> int:
        return min(2 * self._lengths.longest, self._settings.max_tokens)  # One row's prompt, with another's completion.

    def _prepare(self, examples: Sequence[Labelled]) -> Prepared:
        batch = Batch(list(map(TokenSequence.predicting, examples)), 1, self._shape)
        desirable = np.array([example.desirable for example in examples])
        inputs = {
            "weight": batch.at(batch.starts, np.where(desirable, self._good_weight, self._bad_weight)),
            "desirable": batch.per_token(desirable),
            "reference_logprobs": self._reference_logprobs(batch),
            "reference_point": self._reference_point(examples),
        }
        return Prepared(batch, inputs, np.ones(len(examples), int))

    def _reference_point(self, examples: Sequence[Labelled]) -> float:
        """The paper's estimate of KL: the mean log-ratio of completions after other rows' prompts, and at least 0."""
        half = len(examples) // 2
        if half == 0:
            return 0.0
        # The completion comes from half a batch away, because neighbours in a held-out file often share their prompt.
        mismatched = [_joined(example, examples[index - half], self._limit) for index, example in enumerate(examples)]
        batch = Batch(list(map(TokenSequence.predicting, mismatched)), 1, self._shape)
        with self._meter.phase("logprobs"):
            log_ratios = self._without_gradient.logprobs(batch) - self._reference.logprobs(batch)
        return max(float(batch.sums(log_ratios).mean()), 0.0)

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        log_ratios = model.logprobs(batch).logprobs - inputs["reference_logprobs"]
        sums = sum_by_sequence(log_ratios, batch.target_sequences, batch.target_mask)
        log_ratio = jnp.take_along_axis(sums, batch.target_sequences, axis=1)
        point = inputs["reference_point"]
        loss = kto_loss(log_ratio, inputs["desirable"] > 0, point, self._settings.beta)
        return {"loss": inputs["weight"] * loss, "log_ratio": log_ratio, "reference_point": point}

    def _per_example(self, found: Outputs, batch: Batch, examples: Sequence[Labelled]) -> dict[str, np.ndarray]:
        log_ratio = found["log_ratio"][batch.starts].astype(float)
        point = found["reference_point"][batch.starts].astype(float)
        desirable = np.array([example.desirable for example in examples])
        reward = self._settings.beta * log_ratio
        return {
            "accuracy": (np.sign(log_ratio - point) * np.where(desirable, 1, -1) + 1) / 2,
            "chosen_reward": np.where(desirable, reward, np.nan),
            "rejected_reward": np.where(desirable, np.nan, reward),
            "reference_point": point,
        }

    def _label_weights(self) -> tuple[float, float]:
        """The weights of good and of bad completions. If neither is set, they make up for a much rarer label."""
        settings = self._settings
        good = sum(label for dataset in self.data.train for label in dataset.details())
        bad = sum(map(len, self.data.train)) - good
        good_weight = settings.desirable_weight or 1.0
        bad_weight = settings.undesirable_weight or 1.0
        smaller, larger = sorted([good * good_weight, bad * bad_weight])
        if larger <= _MOST_IMBALANCE * smaller:
            return good_weight, bad_weight
        counts = f"{good:,} completions are labelled good and {bad:,} bad."
        if not (good and bad):
            logger.warning(f"{counts} KTO needs both.")
        elif settings.desirable_weight or settings.undesirable_weight:
            logger.warning(f"{counts} desirable_weight / undesirable_weight = {bad / good:.3g} evens them out.")
        else:
            logger.info(f"{counts} The rarer label gets a weight of {larger / smaller:.3g}.")
            return larger / good, larger / bad
        return good_weight, bad_weight


def _joined(first: Tokens, second: Tokens, limit: int) -> Tokens:
    """The first one's prompt and the second one's completion, cut to the limit."""
    end = first.loss_mask.argmax()
    start = second.loss_mask.argmax()
    ids = np.r_[first.ids[:end], second.ids[start:]]
    loss_mask = np.r_[first.loss_mask[:end], second.loss_mask[start:]]
    return Tokens(ids[:limit], loss_mask[:limit])

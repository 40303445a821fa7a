"""The stages that learn from a chosen and a rejected completion: reward training, and the DPO family."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.offline import OfflineTrainer, Prepared
from jaxrlhf.algorithms.trainer import DataChoices
from jaxrlhf.batching.microbatches import Microbatch, Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.examples import Pair
from jaxrlhf.models.passes import Grids, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import orpo_loss, preference_loss, ranking_loss, simpo_loss, sum_by_sequence
from jaxrlhf.runtime.context import Context


class PairTrainer(OfflineTrainer):
    """A pair stays in one shard and shares its prompt. Its loss stands at the chosen completion's first target."""

    def _pack(self, sequences: list[TokenSequence]) -> tuple[Packed, np.ndarray]:
        packed = pack(sequences, consecutive(len(sequences), 2), self._shape, together=True)
        weight = np.zeros(packed.grid_shape)
        weight[::2, 0] = 1
        return packed, weight

    @staticmethod
    def _sides(values: jax.Array, batch: Microbatch) -> tuple[jax.Array, jax.Array]:
        """At each target, the sums of `values` over its pair's chosen completion and over its rejected one."""
        sums = sum_by_sequence(values, batch.target_sequences, batch.target_mask)
        chosen = batch.target_sequences // 2 * 2
        return jnp.take_along_axis(sums, chosen, axis=1), jnp.take_along_axis(sums, chosen + 1, axis=1)

    def _per_example(self, found: Grids, examples: Sequence[Pair]) -> dict[str, np.ndarray]:
        chosen, rejected = found["chosen"][::2, 0].astype(float), found["rejected"][::2, 0].astype(float)
        accuracy = (np.sign(chosen - rejected) + 1) / 2  # A tie counts as half right.
        return {"accuracy": accuracy, "chosen_reward": chosen, "rejected_reward": rejected}


class RewardTrainer(PairTrainer):
    _head = "linear"
    _inputs = ("weight", "margin")

    def __init__(self, settings: config.RewardTraining, context: Context, began_with: DataChoices) -> None:
        self._center_coef = settings.center_coef
        super().__init__(settings, context, began_with)

    def _prepare(self, examples: Sequence[Pair]) -> Prepared:
        sides = [side.ids for pair in examples for side in (pair.chosen, pair.rejected)]
        is_encoder = self.model.folder.architecture.encoder
        packed, weight = self._pack([TokenSequence.reading(ids, 0 if is_encoder else len(ids) - 1) for ids in sides])
        inputs = {"weight": weight, "margin": np.repeat([pair.margin for pair in examples], 2)}
        return Prepared(packed, inputs, np.ones(len(examples), int))

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        chosen, rejected = self._sides(model.scores(batch)[..., 0], batch)
        loss = ranking_loss(chosen, rejected, inputs["margin"], self._center_coef)
        return {"loss": inputs["weight"] * loss, "chosen": chosen, "rejected": rejected}


class DPOTrainer(PairTrainer):
    def __init__(self, settings: config.DPO, context: Context, began_with: DataChoices) -> None:
        self._settings = settings
        self._inputs = ("weight", "token_weight") + ("reference_logprobs",) * settings.needs_reference
        super().__init__(settings, context, began_with)
        if settings.needs_reference:
            self._add_reference(settings.reference, context)

    def chosen_settings(self) -> dict[str, Any]:
        return super().chosen_settings() | {"beta": self._settings.effective_beta}

    def _prepare(self, examples: Sequence[Pair]) -> Prepared:
        sequences = [TokenSequence.predicting(side) for pair in examples for side in (pair.chosen, pair.rejected)]
        packed, weight = self._pack(sequences)
        # DPO takes the sum of a completion's log-probabilities, and the others their mean.
        token_weight = np.array([1 if self._settings.loss == "dpo" else 1 / len(s.labels) for s in sequences])
        inputs = {"weight": weight, "token_weight": token_weight}
        if self._settings.needs_reference:
            inputs["reference_logprobs"] = self._reference_logprobs(packed)
        return Prepared(packed, inputs, np.ones(len(examples), int))

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        settings, beta = self._settings, self._settings.effective_beta
        logprobs = model.logprobs(batch).logprobs - (inputs["reference_logprobs"] if settings.needs_reference else 0)
        chosen, rejected = self._sides(inputs["token_weight"] * logprobs, batch)
        if settings.loss == "simpo":
            loss = simpo_loss(chosen, rejected, beta, settings.simpo_margin)
        elif settings.loss == "orpo":
            loss = orpo_loss(chosen, rejected, beta)
        else:
            loss = preference_loss(chosen, rejected, beta, settings.loss)
        return {"loss": inputs["weight"] * loss, "chosen": beta * chosen, "rejected": beta * rejected}

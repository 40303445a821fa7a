"""DPO (Rafailov et al., 2023), and its relatives IPO, SimPO and ORPO."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxrlhf import config
from jaxrlhf.algorithms.offline import PairTrainer, Prepared
from jaxrlhf.algorithms.trainer import DataChoices
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.examples import Pair
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import orpo_loss, preference_loss, simpo_loss
from jaxrlhf.runtime.context import Context


class DPOTrainer(PairTrainer):
    _inputs: tuple[str, ...] = ("weight", "token_weight")

    def __init__(self, settings: config.DPO, context: Context, began_with: DataChoices) -> None:
        self._settings = settings
        if settings.needs_reference:
            self._inputs += ("reference_logprobs",)
        super().__init__(settings, context, began_with)
        if settings.needs_reference:
            self._add_reference(settings.reference, context)

    def chosen_settings(self) -> dict[str, Any]:
        return super().chosen_settings() | {"beta": self._settings.effective_beta}

    def _prepare(self, examples: Sequence[Pair]) -> Prepared:
        sides = [side for pair in examples for side in (pair.chosen, pair.rejected)]
        batch, inputs, terms = self._paired(list(map(TokenSequence.predicting, sides)))
        # DPO takes the sum of a completion's log-probabilities, and the others their mean.
        inputs["token_weight"] = 1.0 if self._settings.loss == "dpo" else batch.per_token(1 / batch.lengths)
        if self._settings.needs_reference:
            inputs["reference_logprobs"] = self._reference_logprobs(batch)
        return Prepared(batch, inputs, terms)

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        settings = self._settings
        beta = settings.effective_beta
        logprobs = model.logprobs(batch).logprobs - inputs.get("reference_logprobs", 0)
        chosen, rejected = self._sides(inputs["token_weight"] * logprobs, batch)
        if settings.loss == "simpo":
            loss = simpo_loss(chosen, rejected, beta, settings.simpo_margin)
        elif settings.loss == "orpo":
            loss = orpo_loss(chosen, rejected, beta)
        else:
            loss = preference_loss(chosen, rejected, beta, settings.loss)
        return {"loss": inputs["weight"] * loss, "chosen": beta * chosen, "rejected": beta * rejected}

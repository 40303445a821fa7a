"""A reward model learns to score the chosen completion above the rejected one (Ouyang et al., 2022)."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.offline import PairTrainer, Prepared
from jaxrlhf.algorithms.trainer import DataChoices
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.examples import Pair
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.objectives.losses import ranking_loss
from jaxrlhf.runtime.context import Context


class RewardTrainer(PairTrainer):
    _head = "linear"
    _inputs = ("weight", "margin")

    def __init__(self, settings: config.RewardTraining, context: Context, began_with: DataChoices) -> None:
        self._center_coef = settings.center_coef
        super().__init__(settings, context, began_with)

    def _prepare(self, examples: Sequence[Pair]) -> Prepared:
        sides = [side.ids for pair in examples for side in (pair.chosen, pair.rejected)]
        is_encoder = self.model.folder.architecture.encoder
        prepared = self._paired([TokenSequence.reading(ids, 0 if is_encoder else len(ids) - 1) for ids in sides])
        prepared.inputs["margin"] = np.repeat([pair.margin for pair in examples], 2)
        return prepared

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        chosen, rejected = self._sides(model.scores(batch)[..., 0], batch)
        loss = ranking_loss(chosen, rejected, inputs["margin"], self._center_coef)
        return {"loss": inputs["weight"] * loss, "chosen": chosen, "rejected": rejected}

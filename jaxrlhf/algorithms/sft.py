"""Supervised fine-tuning: the mean cross-entropy of the completions' tokens."""

import math
from collections.abc import Sequence

import jax

from jaxrlhf.algorithms.offline import OfflineTrainer, Prepared
from jaxrlhf.algorithms.trainer import Outcome
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.core.language import language_loss
from jaxrlhf.data.examples import Tokens
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer


class SFTTrainer(OfflineTrainer):
    def step(self, step: int) -> Outcome:
        return Outcome(super().step(step).metrics | {"uniform_loss": math.log(self.model.folder.vocab_size)})

    def _prepare(self, examples: Sequence[Tokens]) -> Prepared:
        batch = Batch(list(map(TokenSequence.predicting, examples)), 1, self._shape)
        return Prepared(batch, {"weight": 1.0}, batch.lengths)

    def _loss(self, model: Transformer, batch: Microbatch, **inputs: jax.Array) -> PerTarget:
        return language_loss(model, batch, **inputs)

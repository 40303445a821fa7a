"""The next-token objectives that several stages use."""

from collections.abc import Sequence

import jax

from jaxrlhf.data.batches import Batch, BatchShape, Packed, Query
from jaxrlhf.data.examples import Tokens
from jaxrlhf.data.packing import consecutive, pack
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer


def read_logprobs(model: Transformer, batch: Batch, temperature: float = 1.0) -> PerTarget:
    return {"logprobs": model.logprobs(batch, temperature)[0]}


def language_loss(model: Transformer, batch: Batch, weight: jax.Array) -> PerTarget:
    return {"loss": -weight * model.logprobs(batch)[0]}


def pack_demonstrations(examples: Sequence[Tokens], shape: BatchShape) -> Packed:
    return pack([Query.predicting(tokens) for tokens in examples], consecutive(len(examples)), shape)

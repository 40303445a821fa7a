"""The next-token objectives that several stages use."""

from collections.abc import Sequence

import jax

from jaxrlhf.batching.microbatches import Microbatch, Packed
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.examples import Tokens
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import Truncation


def read_logprobs(
    model: Transformer, batch: Microbatch, temperature: float = 1.0, truncation: Truncation | None = None
) -> PerTarget:
    return {"logprobs": model.logprobs(batch, temperature, truncation).logprobs}


def language_loss(model: Transformer, batch: Microbatch, weight: jax.Array) -> PerTarget:
    return {"loss": -weight * model.logprobs(batch).logprobs}


def pack_demonstrations(examples: Sequence[Tokens], shape: BatchShape) -> Packed:
    return pack([TokenSequence.predicting(tokens) for tokens in examples], consecutive(len(examples)), shape)

"""The next-token objectives that several stages use."""

import jax

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.models.passes import PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.models.truncation import Truncation


def read_logprobs(
    model: Transformer, batch: Microbatch, temperature: float = 1.0, truncation: Truncation | None = None
) -> PerTarget:
    return {"logprobs": model.logprobs(batch, temperature, truncation).logprobs}


def language_loss(model: Transformer, batch: Microbatch, weight: jax.Array) -> PerTarget:
    return {"loss": -weight * model.logprobs(batch).logprobs}

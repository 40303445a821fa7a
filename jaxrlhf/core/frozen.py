"""Language models that are only read."""

import functools

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import read_logprobs
from jaxrlhf.core.moving_reference import MovingReference
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass
from jaxrlhf.models.truncation import Truncation
from jaxrlhf.runtime.context import Context


class Frozen:
    """Computes a model's log-probabilities, without a gradient."""

    def __init__(
        self,
        model: Pretrained | MovingReference,
        shape: BatchShape,
        *,
        temperature: float = 1.0,
        truncation: Truncation | None = None,
        name: str = "reference",
    ) -> None:
        self.model = model
        read = functools.partial(read_logprobs, temperature=temperature, truncation=truncation)
        self._read = ForwardPass(name, model.network, shape, read, model.context.meter)
        self.programs = self._read.programs

    def logprobs(self, batch: Batch) -> np.ndarray:
        return self._read(self.model.weights, batch.packed())["logprobs"]


def open_reference(given: config.Model | None, policy: Pretrained, context: Context, longest: int) -> Pretrained:
    """Without `given`, the reference is the initial policy. Under LoRA, the two share the frozen base weights."""
    if given is None:
        return Pretrained("reference", policy.folder, policy.options, context)
    return open_frozen("reference", given, policy, context, longest)


def open_frozen(role: str, options: config.Model, policy: Pretrained, context: Context, longest: int) -> Pretrained:
    """Opens a model that will be given the policy's token ids, and so must have its vocabulary."""
    folder = open_model(options)
    folder.require_vocabulary_of(policy.folder, role)
    folder.require_positions(longest, "The longest sequence")
    return Pretrained(role, folder, options, context)

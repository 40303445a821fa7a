"""Shows that servers hold the actor's weights, by comparing log-probabilities of a few short samples."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.models.passes import ForwardPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import abstract_array
from jaxrlhf.runtime.programs import Program, shardings_of

# Not 1, which would hide a server that leaves the temperature out. Above it, so that unlikely tokens come up too.
_TEMPERATURE = 1.25
PROBE_PROMPTS = 4
_TOKENS = 8
_STRENGTHS = (0.03, 0.1, 0.3, 1.0)


class Probes:
    """The prompts stay the same all through a run, so a prefix cache that outlives its weights shows up."""

    def __init__(self, network: Network, prompts: Sequence[list[int]], max_new_tokens: int, context: Context) -> None:
        self._network = network
        self._prompts = prompts
        tokens = min(_TOKENS, max_new_tokens)
        self.requests = [Request(prompt, 2 * index, _TEMPERATURE, tokens) for index, prompt in enumerate(self._prompts)]
        lengths = [len(prompt) + tokens for prompt in self._prompts]
        shape = context.batch_shape(max(lengths), Lengths.of_array(np.array([sum(lengths)])))
        self._read = ForwardPass("probes", network, shape, _read_logprobs, context.meter)
        inputs = (network.trainable, abstract_array(network.mesh, (), jnp.float32))
        self._perturb = Program("perturbation", self._perturbed, inputs, shardings_of(network.trainable))
        self.programs = [*self._read.programs, self._perturb]

    def logprobs(self, weights: Weights, results: Sequence[Result]) -> np.ndarray:
        """The trainer's, for one server's results to `requests`."""
        sequences = [
            TokenSequence.completing(prompt, result.ids) for prompt, result in zip(self._prompts, results, strict=True)
        ]
        return self._read(weights, pack(sequences, consecutive(len(sequences)), self._read.shape))["logprobs"]

    def gap(self, weights: Weights, results: Sequence[Result]) -> float:
        theirs = np.concatenate([result.logprobs for result in results])
        gap = np.abs(self.logprobs(weights, results).ravel() - theirs).mean()
        return float(np.nan_to_num(gap, nan=np.inf))

    def visibly_changed(self, weights: Weights, results: Sequence[Result], gap: float) -> Weights:
        """The weights under the weakest noise that moves these results' log-probabilities by `gap`."""
        before = self.logprobs(weights, results)
        changed: Weights = {}
        for strength in _STRENGTHS:
            changed.clear()  # So that there is never more than one copy.
            changed = weights | self._perturb({name: weights[name] for name in self._network.trainable}, strength)
            if np.abs(self.logprobs(changed, results) - before).mean() > gap:
                break
        return changed

    def _perturbed(self, weights: Weights, strength: jax.Array) -> Weights:
        adapters = self._network.adapters

        def perturbed(name: str, weight: jax.Array) -> jax.Array:
            # Any irregular pattern will do, and this one takes far less time and memory than random numbers.
            indices = jnp.indices(weight.shape, sparse=True)
            noise = jnp.sin(math.prod((axis + 1.7) * (1 + index % 97) for axis, index in enumerate(indices)))
            if adapters and name.endswith(".lora_b"):  # It starts at 0, so there is nothing to scale.
                return weight + strength * noise * 2 / (adapters.scale * math.sqrt(adapters.rank))
            return weight * (1 + strength * noise)

        return {name: perturbed(name, weight) for name, weight in weights.items()}


def _read_logprobs(model: Transformer, batch: Microbatch) -> PerTarget:
    return {"logprobs": model.logprobs(batch, _TEMPERATURE).logprobs}

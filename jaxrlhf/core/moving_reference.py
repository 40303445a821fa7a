"""A reference that is an exponential moving average of the actor."""

import jax
import jax.numpy as jnp

from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.programs import Program, shardings_of


class MovingReference:
    """The actor's network and frozen weights, with an `average` in place of each trained weight.

    Averages are float32 like those weights, because bfloat16 would round a step's change away.
    """

    def __init__(self, actor: Pretrained, decay: float) -> None:
        self._actor = actor
        self._decay = decay
        self.network = actor.network
        self.context = actor.context
        self.average: Weights = {}
        shapes = self.network.trainable
        self._shardings = shardings_of(shapes)
        actor.context.resident_bytes["reference"] = bytes_per_device(shapes)
        self.program = Program("reference update", self._moved, (shapes, shapes), self._shardings, (0,))

    @property
    def weights(self) -> Weights:
        return self._actor.weights | self.average

    def load(self, saved: Weights | None) -> None:
        """A new run begins with a copy of the actor's trained weights, because each update frees those arrays."""
        copy = jax.jit(lambda weights: jax.tree.map(jnp.copy, weights), out_shardings=self._shardings)
        self.average = saved or copy(self._trained_weights())

    def follow(self) -> None:
        """Moves the average one step towards the actor's weights."""
        self.average = self.program(self.average, self._trained_weights())

    def _trained_weights(self) -> Weights:
        return {name: self._actor.weights[name] for name in self.network.trainable}

    def _moved(self, average: Weights, weights: Weights) -> Weights:
        """Unlike `optax.incremental_update`, this form does not drift by rounding where the two are equal."""
        return jax.tree.map(lambda old, new: old + (1 - self._decay) * (new - old), average, weights)

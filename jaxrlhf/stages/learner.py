"""A model in training: its optimiser state, and the program that applies an update."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrlhf import config
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.runtime.mesh import abstract_array, bytes_per_device
from jaxrlhf.runtime.programs import Program, placed, shardings_of, zeros_program

# "weights" (the trainable ones), Adam's "mean" and "variance" by the same names, and the number of "updates".
# Plain dictionaries, so that checkpoints do not depend on a library's classes.
TrainState = dict[str, Any]

_LORA_RATE_FACTOR = 10


def learning_rate(optimizer: config.Optimizer, step: int, total_steps: int) -> float:
    """The rate of a step, counted from 1. The first and the last step both have a rate above 0."""
    assert optimizer.learning_rate is not None
    if step <= optimizer.warmup_steps:
        return optimizer.learning_rate * step / optimizer.warmup_steps
    decay_steps = optimizer.decay_steps or total_steps - optimizer.warmup_steps
    progress = min((step - 1 - optimizer.warmup_steps) / decay_steps, 1)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.learning_rate * factors[optimizer.schedule]


class Learner:
    def __init__(self, model: Pretrained, total_steps: int, usual_rate: float) -> None:
        self.model, self.optimizer, self._total_steps = model, model.options.optimizer, total_steps
        if self.optimizer.learning_rate is None:
            rate = usual_rate * _LORA_RATE_FACTOR if model.network.adapters else usual_rate
            self.optimizer = dataclasses.replace(self.optimizer, learning_rate=round(rate, 12))  # Not 9.99...e-06.
        self.skipped_updates = self.updates_begun = 0
        trainable, mesh = model.network.trainable, model.network.mesh
        moments = {"mean": trainable, "variance": trainable, "updates": abstract_array(mesh, (), jnp.int32)}
        self.shapes: TrainState = {"weights": trainable, **moments}
        self._moments: TrainState = {}
        model.context.resident_bytes[f"{model.role} optimiser"] = bytes_per_device(moments)
        self.zero_gradients = zeros_program(f"{model.role} gradients", trainable)
        scalar = abstract_array(mesh, (), jnp.float32)
        outputs = shardings_of((self.shapes, scalar))
        self._apply = Program(
            f"{model.role} update", self._updated, (self.shapes, trainable, scalar), outputs, (0,), trainable
        )
        self.programs = [self.zero_gradients, self._apply]

    def load(self, seed: int, saved: TrainState | None) -> None:
        self.model.load(seed, saved["weights"] if saved else None)
        self._moments = {key: value for key, value in saved.items() if key != "weights"} if saved else self._start()

    def _start(self) -> TrainState:
        count = placed(self.shapes["updates"], 0)
        return {"mean": self.zero_gradients(), "variance": self.zero_gradients(), "updates": count}

    @property
    def state(self) -> TrainState:
        return {"weights": {name: self.model.weights[name] for name in self.shapes["weights"]}, **self._moments}

    def update(self, gradients: Weights, step: int) -> dict[str, float]:
        """Applies the gradients and frees them. If they are not finite, nothing changes."""
        rate = learning_rate(self.optimizer, step, self._total_steps)
        self.updates_begun += 1
        self._moments, norm = self._apply(self.state, gradients, rate)
        self.model.weights |= self._moments.pop("weights")
        gradients.clear()
        self.skipped_updates += not math.isfinite(norm)
        return {"grad_norm": float(norm), "learning_rate": rate}

    def _updated(self, state: TrainState, gradients: Weights, rate: jax.Array) -> tuple[TrainState, jax.Array]:
        optimizer, weights = self.optimizer, state["weights"]
        norm = optax.tree.norm(gradients)
        if optimizer.max_grad_norm is not None:
            gradients = optax.tree.scale(jnp.minimum(1, optimizer.max_grad_norm / norm), gradients)
        adam = optax.scale_by_adam(optimizer.beta1, optimizer.beta2, optimizer.epsilon)
        before = optax.ScaleByAdamState(state["updates"], state["mean"], state["variance"])
        directions, after = adam.update(gradients, before)

        def moved(name: str, weight: jax.Array) -> jax.Array:
            decays = self.model.network.described[name].decays
            return weight - rate * (directions[name] + decays * optimizer.weight_decay * weight)

        weights = {name: moved(name, weight) for name, weight in weights.items()}
        updated = {"weights": weights, "mean": after.mu, "variance": after.nu, "updates": after.count}
        return optax.tree.where(jnp.isfinite(norm), updated, state), norm

"""A model in training: its optimiser state, and the program that applies an update."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrlhf.core.moving_reference import MovingReference
from jaxrlhf.core.offloaded_update import update_by_layers
from jaxrlhf.core.optimizer_state import StateLayout, Tree
from jaxrlhf.core.optimizers import make_schedule, make_transformation
from jaxrlhf.errors import UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.runtime.host_memory import is_in_host_memory, to_device
from jaxrlhf.runtime.mesh import abstract_array, bytes_per_device
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.runtime.platform import platform_of
from jaxrlhf.runtime.programs import Program, placed, shardings_of, zeros_program
from jaxrlhf.user_code import exception_in_words

# "weights" (the trainable ones), beside the parts of the optimiser's state and a moving "reference".
Arrays = dict[str, Any]

_LORA_RATE_FACTOR = 10


class TrainState:
    def __init__(
        self, model: Pretrained, total_steps: int | None, usual_rate: float, reference_ema: float | None = None
    ) -> None:
        self.model = model
        self._peak_rate = _peak_rate(model, usual_rate)
        self.optimizer = dataclasses.replace(model.options.optimizer, learning_rate=self._peak_rate)
        self._schedule = make_schedule(self.optimizer, total_steps)
        self.skipped_updates = self.updates_begun = 0
        trainable, mesh = model.network.trainable, model.network.mesh
        self._is_built_in = not callable(self.optimizer.algorithm)
        if not self._is_built_in:
            self._require_working_algorithm()
        state = jax.eval_shape(self._init, trainable)
        self._layout = StateLayout(
            state, trainable, mesh, is_built_in=self._is_built_in, offload=self.optimizer.offload
        )
        self._optimizer_state: Tree = {}
        self.shapes: Arrays = {"weights": trainable, **self._layout.shapes}
        self.offloaded_bytes = bytes_per_device(list(filter(is_in_host_memory, jax.tree.leaves(self._layout.shapes))))
        self.optimizer_bytes = bytes_per_device(self._layout.shapes) - self.offloaded_bytes
        model.context.resident_bytes[f"{model.role} optimiser"] = self.optimizer_bytes
        self.zero_gradients = zeros_program(f"{model.role} gradients", trainable)
        step = abstract_array(mesh, (), jnp.int32)
        outputs = shardings_of((self.shapes, step))
        self._apply = Program(
            f"{model.role} update", self._updated, (self.shapes, trainable, step), outputs, (0,), trainable
        )
        self._apply.compiler_options |= platform_of(self._apply.device).in_place_options
        if self.optimizer.offload:
            self._apply.compiler_options |= platform_of(self._apply.device).offload_options
        self.programs = [self.zero_gradients, self._apply]
        self.reference = None if reference_ema is None else MovingReference(model, reference_ema)
        if self.reference:
            self.shapes = self.shapes | {"reference": trainable}
            self.programs.append(self.reference.program)

    @allocating_for("state")
    def load(self, seed: int, saved: Arrays | None) -> None:
        self.model.load(seed, saved["weights"] if saved else None)
        self._optimizer_state = {part: saved[part] for part in self._layout.shapes} if saved else self._start()
        if self.reference:
            self.reference.load(saved["reference"] if saved else None)

    @property
    def arrays(self) -> Arrays:
        reference = {"reference": self.reference.average} if self.reference else {}
        return {"weights": self._trained_weights, **self._optimizer_state, **reference}

    @allocating_for("state")
    def update(self, gradients: Weights, step: int) -> dict[str, float]:
        """Applies the gradients and frees them. If the update is not finite, nothing changes."""
        self.updates_begun += 1
        state = {"weights": self._trained_weights, **self._optimizer_state}
        self._optimizer_state, found = self._apply(state, gradients, step)
        self.model.weights |= self._optimizer_state.pop("weights")
        gradients.clear()
        found = jax.device_get(found)
        self.skipped_updates += bool(found["is_skipped"])
        return {"grad_norm": float(found["norm"]), "learning_rate": self._peak_rate * float(found["share"])}

    @property
    def _trained_weights(self) -> Weights:
        return {name: self.model.weights[name] for name in self.model.network.trainable}

    def _transformation(self, share: Any = 1.0) -> optax.GradientTransformation:
        network = self.model.network
        described = {name: network.described[name] for name in network.trainable}
        return make_transformation(self.optimizer, described, self._peak_rate * jnp.asarray(share))

    def _init(self, weights: Weights) -> optax.OptState:
        return self._transformation().init(weights)

    def _start(self) -> Tree:
        def start(weights: Weights) -> Tree:
            return self._layout.to_stored(self._init(weights))

        shapes = self._layout.shapes
        if self.optimizer.algorithm == "adamw" and not self.optimizer.offload:  # This saves a compilation.
            count = placed(shapes["updates"], 0)
            return {"mean": self.zero_gradients(), "variance": self.zero_gradients(), "updates": count}
        program = jax.jit(start, out_shardings=shardings_of(shapes), compiler_options=self._apply.compiler_options)
        return program(self._trained_weights)

    def _updated(self, state: Arrays, gradients: Weights, step: jax.Array) -> tuple[Arrays, Tree]:
        share = self._schedule(step)
        norm = optax.tree.norm(gradients)
        propose = functools.partial(self._proposed, share, norm)

        def update(state: Arrays, gradients: Weights) -> Arrays:
            return optax.tree.where(is_finite, propose(state, gradients)[0], state)

        if not self.optimizer.offload:
            proposed, is_finite = propose(state, gradients)
            updated = optax.tree.where(is_finite, proposed, state)
        elif self._is_built_in:
            is_finite = jnp.isfinite(norm)
            updated = update_by_layers(update, state, gradients, self.model.network.described)
        else:
            # The state is read a second time. Or else the device would hold all of it until the verdict is known.
            _, is_finite = propose(to_device(state), gradients)
            state, gradients, is_finite = jax.lax.optimization_barrier((state, gradients, is_finite))
            updated = update(to_device(state), gradients)
        return updated, {"norm": norm, "share": share, "is_skipped": ~is_finite}

    def _proposed(self, share: Any, norm: jax.Array, state: Arrays, gradients: Weights) -> tuple[Arrays, jax.Array]:
        """The weights and the optimiser's state after the update, and whether that is finite."""
        weights = state["weights"]
        if self.optimizer.max_grad_norm is not None:  # With `clip_by_global_norm`, XLA would copy the gradients.
            gradients = optax.tree.scale(jnp.minimum(1, self.optimizer.max_grad_norm / norm), gradients)
        updates, after = self._transformation(share).update(gradients, self._layout.from_stored(state), weights)
        is_finite = jnp.isfinite(norm)
        if not self._is_built_in:  # Ours are finite if the gradient is, which saves them this pass.
            is_finite &= jnp.isfinite(optax.tree.norm(updates))
        return {"weights": optax.apply_updates(weights, updates), **self._layout.to_stored(after)}, is_finite

    def _require_working_algorithm(self) -> None:
        def first_update(weights: Weights) -> Weights:
            updates, _ = self._transformation().update(weights, self._init(weights), weights)
            return optax.apply_updates(weights, updates)

        try:
            jax.eval_shape(first_update, self.model.network.trainable)
        except Exception as error:
            raise UserError(
                f"The {self.model.role}'s optimizer.algorithm failed. It must take a schedule, and return an optax "
                f"transformation that needs only gradients and weights. {exception_in_words(error)}"
            ) from error


def _peak_rate(model: Pretrained, usual_rate: float) -> float:
    if model.options.optimizer.learning_rate is not None:
        return model.options.optimizer.learning_rate
    rate = usual_rate * _LORA_RATE_FACTOR if model.network.adapters else usual_rate
    return round(rate, 12)  # Not 9.99...e-06.

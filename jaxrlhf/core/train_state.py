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

# Has "weights" (the trainable ones), the parts of the optimiser's state, and "reference" if that is a moving one.
Arrays = dict[str, Any]

_LORA_RATE_FACTOR = 10


class TrainState:
    """A model's trained weights, its optimiser's state and any moving reference: the arrays of a checkpoint."""

    def __init__(
        self, model: Pretrained, total_steps: int | None, usual_rate: float, reference_ema: float | None = None
    ) -> None:
        self.model = model
        self._peak_rate = _peak_rate(model, usual_rate)
        self.optimizer = dataclasses.replace(model.options.optimizer, learning_rate=self._peak_rate)
        self._schedule = make_schedule(self.optimizer, total_steps)
        self.skipped_updates = 0  # The training loop resets it before each step.
        self.updates_begun = 0

        trainable = model.network.trainable
        mesh = model.network.mesh
        self._is_built_in = not callable(self.optimizer.algorithm)
        if not self._is_built_in:
            self._require_working_algorithm()
        state = jax.eval_shape(self._init, trainable)
        self._layout = StateLayout(
            state, trainable, mesh, is_built_in=self._is_built_in, offload=self.optimizer.offload
        )
        self._optimizer_state: Tree = {}
        self.shapes: Arrays = {"weights": trainable, **self._layout.shapes}
        offloaded = [shape for shape in jax.tree.leaves(self._layout.shapes) if is_in_host_memory(shape)]
        self.offloaded_bytes = bytes_per_device(offloaded)
        self.optimizer_bytes = bytes_per_device(self._layout.shapes) - self.offloaded_bytes
        model.context.resident_bytes[f"{model.role} optimiser"] = self.optimizer_bytes

        self.zero_gradients = zeros_program(f"{model.role} gradients", trainable)
        step = abstract_array(mesh, (), jnp.int32)
        inputs = (self.shapes, trainable, step)
        outputs = shardings_of((self.shapes, step))
        self._apply = Program(f"{model.role} update", self._updated, inputs, outputs, donate=(0,), transient=trainable)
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
        """Loads the arrays that a checkpoint has `saved`, or else those of a new run."""
        if saved:
            self.model.load(seed, saved["weights"])
            self._optimizer_state = {part: saved[part] for part in self._layout.shapes}
        else:
            self.model.load(seed, None)
            self._optimizer_state = self._start()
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
        updated, found = self._apply(state, gradients, step)
        self.model.weights |= updated.pop("weights")
        self._optimizer_state = updated
        gradients.clear()
        found = jax.device_get(found)
        if found["is_skipped"]:
            self.skipped_updates += 1
        return {"grad_norm": float(found["norm"]), "learning_rate": self._peak_rate * float(found["share"])}

    @property
    def _trained_weights(self) -> Weights:
        return {name: self.model.weights[name] for name in self.model.network.trainable}

    def _transformation(self, share: Any = 1.0) -> optax.GradientTransformation:
        """The optimiser at this share of the peak learning rate."""
        network = self.model.network
        described = {name: network.described[name] for name in network.trainable}
        return make_transformation(self.optimizer, described, self._peak_rate * jnp.asarray(share))

    def _init(self, weights: Weights) -> optax.OptState:
        return self._transformation().init(weights)

    def _start(self) -> Tree:
        """The optimiser's state before the first update."""

        def start(weights: Weights) -> Tree:
            return self._layout.to_stored(self._init(weights))

        shapes = self._layout.shapes
        if self.optimizer.algorithm == "adamw" and not self.optimizer.offload:  # This saves a compilation.
            count = placed(shapes["updates"], 0)
            return {"mean": self.zero_gradients(), "variance": self.zero_gradients(), "updates": count}
        program = jax.jit(start, out_shardings=shardings_of(shapes), compiler_options=self._apply.compiler_options)
        return program(self._trained_weights)

    def _updated(self, state: Arrays, gradients: Weights, step: jax.Array) -> tuple[Arrays, Tree]:
        """The update's program. Returns the new state, or the old one if the update is not finite, and its metrics."""
        share = self._schedule(step)
        norm = optax.tree.norm(gradients)
        if self.optimizer.offload:
            updated, is_finite = self._updated_from_host(share, norm, state, gradients)
        else:
            proposed, is_finite = self._proposed(share, norm, state, gradients)
            updated = optax.tree.where(is_finite, proposed, state)
        return updated, {"norm": norm, "share": share, "is_skipped": ~is_finite}

    def _updated_from_host(
        self, share: Any, norm: jax.Array, state: Arrays, gradients: Weights
    ) -> tuple[Arrays, jax.Array]:
        """The new state and whether the update is finite, for an optimiser's state that is in host memory.

        It finds `is_finite` first. Otherwise the device would hold the whole state until that is known.
        """

        def update_if(is_finite: jax.Array, state: Arrays, gradients: Weights) -> Arrays:
            proposed, _ = self._proposed(share, norm, state, gradients)
            return optax.tree.where(is_finite, proposed, state)

        if self._is_built_in:
            is_finite = jnp.isfinite(norm)
            update = functools.partial(update_if, is_finite)
            return update_by_layers(update, state, gradients, self.model.network.described), is_finite

        # A user's algorithm runs twice: once to find `is_finite`, and once to update. The barrier keeps the two apart.
        _, is_finite = self._proposed(share, norm, to_device(state), gradients)
        state, gradients, is_finite = jax.lax.optimization_barrier((state, gradients, is_finite))
        return update_if(is_finite, to_device(state), gradients), is_finite

    def _proposed(self, share: Any, norm: jax.Array, state: Arrays, gradients: Weights) -> tuple[Arrays, jax.Array]:
        """Clips the gradients and runs the optimiser. Returns the new state, and whether the update is finite."""
        weights = state["weights"]
        if self.optimizer.max_grad_norm is not None:  # With `clip_by_global_norm`, XLA would copy the gradients.
            gradients = optax.tree.scale(jnp.minimum(1, self.optimizer.max_grad_norm / norm), gradients)
        updates, after = self._transformation(share).update(gradients, self._layout.from_stored(state), weights)
        is_finite = jnp.isfinite(norm)
        if not self._is_built_in:  # A built-in algorithm's update is finite if the gradient is.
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

"""An `Optimizer` config as optax's schedule and transformation."""

import math
from collections.abc import Mapping

import jax
import optax

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.models.network import Weight, Weights

_MUON_MOMENTUM = 0.95
# The RMS of Adam's typical update at a rate of 1 (Liu et al., 2025). Muon's are scaled to it, to use the same rates.
_ADAM_RMS = 0.2


def make_schedule(optimizer: config.Optimizer, total_steps: int | None) -> optax.Schedule:
    """The share of the peak rate at a step, counted from 1. It would reach 0 one step after the last."""
    if optimizer.schedule != "constant" and not optimizer.decay_steps and total_steps is None:
        raise UserError(f"The {optimizer.schedule} schedule needs optimizer.decay_steps, as the run has no set length.")
    decay_steps = optimizer.decay_steps or max((total_steps or 0) - optimizer.warmup_steps, 1)
    warmup = optax.linear_schedule(0.0, 1.0, max(optimizer.warmup_steps, 1))
    decays = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, decay_steps),
        "cosine": optax.cosine_decay_schedule(1.0, decay_steps),
    }
    return optax.join_schedules([warmup, decays[optimizer.schedule]], [optimizer.warmup_steps + 1])


def make_transformation(
    optimizer: config.Optimizer, described: Mapping[str, Weight], rate: jax.Array
) -> optax.GradientTransformation:
    """The transformation for one update at this rate.

    The rate is fixed here because optax's schedules count updates, and a step may make several, or none.
    """
    if callable(optimizer.algorithm):
        own = optimizer.algorithm(lambda count: rate)
        if not isinstance(own, optax.GradientTransformation):
            raise TypeError(f"it returned {own!r:.100}")
        return own
    direction = optax.scale_by_adam(optimizer.beta1, optimizer.beta2, optimizer.epsilon)
    if optimizer.algorithm == "muon":
        muon = optax.chain(optax.trace(_MUON_MOMENTUM, nesterov=True), optax.stateless(_orthogonalize_layers))
        labels = {name: "muon" if _holds_matrices(weight) else "adam" for name, weight in described.items()}
        direction = optax.partition({"muon": muon, "adam": direction}, labels)
    decays = {name: weight.decays for name, weight in described.items()}
    weight_decay = optax.add_decayed_weights(optimizer.weight_decay, decays)
    return optax.chain(direction, weight_decay, optax.scale_by_learning_rate(rate))


def _holds_matrices(weight: Weight) -> bool:
    """Whether Muon updates it. That leaves out embeddings, heads, and depthwise convolutions (with an axis of 1)."""
    has_matrix_shape = len(weight.shape) > 1 and min(weight.shape[-2:]) > 1
    return bool(weight.layers) and weight.leaf != "bias" and has_matrix_shape


def _orthogonalize_layers(momentum: Weights, _: Weights | None) -> Weights:
    """One layer at a time, as devices may each hold a whole Gram matrix."""
    return jax.tree.map(lambda stack: jax.lax.map(_orthogonalize, stack), momentum)


def _orthogonalize(matrices: jax.Array) -> jax.Array:
    """Orthogonalises each matrix in the last two axes. Any other axes are those of experts."""
    rows, columns = matrices.shape[-2:]
    # Optax 0.2.6 rescales a matrix whose output axis is the longer one.
    reduction_axis, output_axis = (-2, -1) if rows >= columns else (-1, -2)
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis, output_axis)
    # Optax's own momentum has a bias correction that the paper's lacks.
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    orthogonal, _ = muon.update(matrices, muon.init(matrices))
    return _ADAM_RMS * math.sqrt(max(rows, columns)) * orthogonal

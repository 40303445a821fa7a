"""Applies an update to an optimiser's state that lies in host memory, bringing a part to the device at a time."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import traverse_util

from jaxrlhf.core.optimizer_state import Tree
from jaxrlhf.models.network import Weight, Weights
from jaxrlhf.runtime.host_memory import to_device

Flat = dict[tuple[str, ...], Any]  # By part and weight, such as ("mean", "norm.weight").
Update = Callable[[Tree, Weights], Tree]  # From the weights with their state, and the gradients.


def update_by_layers(update: Update, state: Tree, gradients: Weights, described: Mapping[str, Weight]) -> Tree:
    """For an algorithm that treats each layer alone. One stack of experts may hold most of a model."""
    flat = traverse_util.flatten_dict(state)

    def update_part(own: Flat, own_gradients: Weights) -> Flat:
        """The work on all other weights is unused, so JAX leaves it out."""
        after = update(traverse_util.unflatten_dict(to_device(flat | own)), gradients | own_gradients)
        return _of_weights(traverse_util.flatten_dict(after), own_gradients)

    def update_layer(names: list[str], layer: jax.Array, stacks: Flat) -> Flat:
        take = functools.partial(jax.lax.dynamic_index_in_dim, index=layer)
        after = update_part(*jax.tree.map(take, (stacks, {name: gradients[name] for name in names})))
        return jax.tree.map(functools.partial(_with_layer, layer), stacks, after)

    updated = traverse_util.flatten_dict(update(to_device(state), gradients))
    for layers in sorted({described[name].layers for name in gradients} - {()}):
        names = [name for name in gradients if described[name].layers == layers]
        updated |= jax.lax.fori_loop(0, len(layers), functools.partial(update_layer, names), _of_weights(flat, names))
    return traverse_util.unflatten_dict(updated)


def _of_weights(flat: Flat, names: Collection[str]) -> Flat:
    return {key: array for key, array in flat.items() if key[-1] in names}


def _with_layer(layer: jax.Array, stack: jax.Array, new: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, jax.device_put(new, jax.typeof(stack).memory_space), layer, 0)

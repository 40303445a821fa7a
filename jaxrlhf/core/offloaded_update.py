"""Updates an optimiser's state that is in host memory, bringing one layer of it to the device at a time."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import traverse_util

from jaxrlhf.core.optimizer_state import Tree
from jaxrlhf.models.network import Weight, Weights
from jaxrlhf.runtime.host_memory import to_device

Flat = dict[tuple[str, ...], Any]  # By part and weight, such as ("mean", "norm.weight").
Update = Callable[[Tree, Weights], Tree]  # Takes the weights with the optimiser's state, and the gradients.


def update_by_layers(update: Update, state: Tree, gradients: Weights, described: Mapping[str, Weight]) -> Tree:
    """Returns `update(state, gradients)`, for an algorithm in which each layer's update is independent of the others.

    It goes by layers and not by weights, because one stack of experts may hold most of a model.
    """
    flat = traverse_util.flatten_dict(state)

    def update_part(own: Flat, own_gradients: Weights) -> Flat:
        """Traces the whole update, and returns only this part of it, so JAX leaves out the work on other weights."""
        before = traverse_util.unflatten_dict(to_device(flat | own))
        after = update(before, gradients | own_gradients)
        return _of_weights(traverse_util.flatten_dict(after), own_gradients)

    def update_layer(names: list[str], layer: jax.Array, stacks: Flat) -> Flat:
        take = functools.partial(jax.lax.dynamic_index_in_dim, index=layer)
        stacked_gradients = {name: gradients[name] for name in names}
        own, own_gradients = jax.tree.map(take, (stacks, stacked_gradients))
        after = update_part(own, own_gradients)
        return jax.tree.map(functools.partial(_with_layer, layer), stacks, after)

    # Of this whole update, only the arrays outside the layers are used. The loops replace the others.
    updated = traverse_util.flatten_dict(update(to_device(state), gradients))
    for layers in sorted({described[name].layers for name in gradients} - {()}):
        names = [name for name in gradients if described[name].layers == layers]
        stacks = _of_weights(flat, names)
        updated |= jax.lax.fori_loop(0, len(layers), functools.partial(update_layer, names), stacks)
    return traverse_util.unflatten_dict(updated)


def _of_weights(flat: Flat, names: Collection[str]) -> Flat:
    return {key: array for key, array in flat.items() if key[-1] in names}


def _with_layer(layer: jax.Array, stack: jax.Array, new: jax.Array) -> jax.Array:
    new = jax.device_put(new, jax.typeof(stack).memory_space)
    return jax.lax.dynamic_update_index_in_dim(stack, new, layer, 0)

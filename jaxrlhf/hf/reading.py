"""From a model's files to our weights: stacked, cast or quantised, and in their shards."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.hf.families.family import Tensors
from jaxrlhf.hf.inventory import Inventory
from jaxrlhf.hf.names import to_ours
from jaxrlhf.hf.tensors import read_tensors
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.models.quantization import quantize
from jaxrlhf.runtime.mesh import bytes_per_device

_BYTES_AT_A_TIME = 1 << 30  # On a device. Each program is a compilation, and holds its inputs beside its results.


class _Recipe(NamedTuple):
    form: Tensors
    shape: tuple[int, ...]  # Of one layer's weight.
    is_stack: bool
    dtype: Any
    quantization: str | None


def read_weights(inventory: Inventory, network: Network, names: Sequence[str], layers: slice = slice(None)) -> Weights:
    """A quantised weight's codes and scales come together. Of a stack, only `layers` are read."""
    found: Weights = {}
    whole = []
    for name in dict.fromkeys(_names_with(name)[0] for name in names):
        weight = network.described[name]
        if weight.layers and (len(_names_with(name)) > 1 or weight.module.startswith("layers.experts.")):
            # All layers at once would not fit.
            by_layer = [_read(inventory, network, [name], slice(n, n + 1)) for n in range(len(weight.layers))[layers]]
            for each in _names_with(name):
                join = _placed(jnp.concatenate, network.shapes[each].sharding, ())
                found[each] = join([part[each] for part in by_layer])
        else:
            whole.append(name)
    for batch in _batches(network, whole):
        found |= _read(inventory, network, batch, layers)
    return found


def _names_with(name: str) -> list[str]:
    module, _, leaf = name.rpartition(".")
    return [f"{module}.codes", f"{module}.scales"] if leaf in ("codes", "scales") else [name]


def _batches(network: Network, names: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for name in names:
        if batch and bytes_per_device([network.shapes[each] for each in (*batch, name)]) > _BYTES_AT_A_TIME:
            yield batch
            batch = []
        batch.append(name)
    if batch:
        yield batch


def _read(inventory: Inventory, network: Network, names: list[str], layers: slice) -> Weights:
    tensors = []
    recipes = []
    for name in names:
        stored = inventory.stored(network, name)
        chosen = stored.weight.layers[layers] or [None]
        tensors.append([(inventory.tensors[each], stored.axes) for layer in chosen for each in stored.names(layer)])
        quantization = network.quantize if len(_names_with(name)) > 1 else None
        is_stack = bool(stored.weight.layers)
        dtype = network.shapes[name].dtype
        recipes.append(_Recipe(stored.form.unnamed(), stored.weight.shape, is_stack, dtype, quantization))
    arrays = iter(read_tensors([tensor for own in tensors for tensor in own], network.mesh))
    parts = [[next(arrays) for _ in own] for own in tensors]
    results = [each for name in names for each in _names_with(name)]
    assemble = _placed(_assemble_all, tuple(network.shapes[name].sharding for name in results), (1,))
    return dict(zip(results, assemble(parts, tuple(recipes)), strict=True))


@functools.cache
def _placed(fn: Any, sharding: Any, static: tuple[int, ...]) -> Any:
    return jax.jit(fn, out_shardings=sharding, static_argnums=static)


def _assemble_all(parts: list[list[jax.Array]], recipes: tuple[_Recipe, ...]) -> tuple[jax.Array, ...]:
    return tuple(array for own, recipe in zip(parts, recipes, strict=True) for array in _assemble(own, recipe))


def _assemble(parts: list[jax.Array], recipe: _Recipe) -> tuple[jax.Array, ...]:
    """From some layers' tensors to their stack, or to its codes and scales."""
    form = recipe.form
    shape = recipe.shape
    per_layer = math.prod(form.counts(shape))
    any_width = (*shape[:-1], -1)  # Codes have fewer columns than the stored tensors.
    layers = [to_ours(form, any_width, parts[start : start + per_layer]) for start in range(0, len(parts), per_layer)]
    whole = jnp.stack(layers) if recipe.is_stack else layers[0]
    new_rows = 0 if recipe.is_stack else shape[0] - len(whole)
    if new_rows:
        mean = whole.mean(0, dtype=jnp.float32).astype(whole.dtype)  # It leaves the others' probabilities almost alone.
        whole = jnp.concatenate([whole, jnp.broadcast_to(mean, (new_rows, *mean.shape))])
    return quantize(whole, recipe.quantization) if recipe.quantization else (whole.astype(recipe.dtype),)

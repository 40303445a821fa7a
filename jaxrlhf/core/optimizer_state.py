"""An optax state as plain dictionaries of sharded arrays, so that checkpoints do not depend on a library's classes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax.sharding import Mesh
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from jaxrlhf.models.network import Shapes
from jaxrlhf.runtime.host_memory import in_host_memory
from jaxrlhf.runtime.mesh import sharding

Tree = dict[str, Any]

# What checkpoints call the fields of the built-in algorithms' states.
_STORED_NAMES = {"mu": "mean", "nu": "variance", "count": "updates", "trace": "momentum"}


class StateLayout:
    """Converts between an optax state and its stored form. `state` has only shapes and dtypes.

    An array that is under a weight's name and has that weight's shape is sharded as the weight is.
    """

    def __init__(self, state: optax.OptState, weights: Shapes, mesh: Mesh, *, is_built_in: bool, offload: bool) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(state)
        key_of = _built_in_key if is_built_in else _own_key
        self._leaves = {key_of(path): leaf for path, leaf in leaves}
        shapes = {}
        for key, (path, leaf) in zip(self._leaves, leaves, strict=True):
            stored = jax.eval_shape(_as_numbers, leaf)
            owners = [weights[part.key] for part in path if isinstance(part, DictKey) and part.key in weights]
            is_like_weight = owners and owners[0].shape == stored.shape
            split = owners[0].sharding if is_like_weight else sharding(mesh, (), ())
            if offload and stored.ndim:
                split = in_host_memory(split)
            shapes[key] = jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=split)
        self.shapes: Tree = traverse_util.unflatten_dict(shapes)

    def to_stored(self, state: optax.OptState) -> Tree:
        arrays = map(_as_numbers, jax.tree.leaves(state))
        stored = traverse_util.unflatten_dict(dict(zip(self._leaves, arrays, strict=True)))
        return jax.tree.map(lambda array, shape: array.astype(shape.dtype), stored, self.shapes)

    def from_stored(self, stored: Tree) -> optax.OptState:
        arrays = traverse_util.flatten_dict(stored)
        leaves = [_as_dtype(arrays[key], leaf.dtype) for key, leaf in self._leaves.items()]
        return jax.tree.unflatten(self._structure, leaves)


def _built_in_key(path: KeyPath) -> tuple[str, ...]:
    """The stored key of a leaf, such as ("mean", "norm.weight"), however deeply optax nests it."""
    field = max(index for index, part in enumerate(path) if isinstance(part, GetAttrKey))
    return _STORED_NAMES[path[field].name], *(part.key for part in path[field + 1 :])


def _own_key(path: KeyPath) -> tuple[str, ...]:
    return "optimizer", jax.tree_util.keystr(path, simple=True, separator=".")


def _as_numbers(array: jax.Array) -> jax.Array:
    """Turns random keys and booleans into integers, because checksums take neither."""
    array = jnp.asarray(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    return array.astype(jnp.uint8) if array.dtype == bool else array


def _as_dtype(array: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(array) if jnp.issubdtype(dtype, jax.dtypes.prng_key) else array.astype(dtype)

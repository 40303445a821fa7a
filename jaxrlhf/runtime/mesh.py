"""The device mesh, and the one table from logical axes to its axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.runtime.chips import chip_of
from jaxrlhf.runtime.host_memory import machine_bytes

Axes = tuple[str | None, ...]

AXIS_NAMES = ("data", "fsdp", "expert", "sequence", "tensor")
_MESH_AXES = {
    "batch": ("data", "fsdp", "expert"),
    "tokens": ("sequence",),
    "parts": ("data", "fsdp", "expert", "sequence"),  # Of the shards' targets, as if each were a shard.
    "hidden": ("fsdp", "expert", "sequence"),
    "experts": ("expert",),
    "expert_hidden": ("fsdp", "sequence"),
    "heads": ("tensor",),
    "own_heads": ("tensor", "sequence"),  # Within a mixer, where a device has all tokens.
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "slots": ("sequence", "tensor"),  # Only for drawing tokens.
}


def make_mesh(sizes: config.Mesh, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    other_axes = sizes.data * sizes.expert * sizes.sequence * sizes.tensor
    fsdp = sizes.fsdp or max(1, len(devices) // other_axes)
    shape = (sizes.data, fsdp, sizes.expert, sizes.sequence, sizes.tensor)
    if math.prod(shape) != len(devices):
        named = axis_sizes(dict(zip(AXIS_NAMES, shape, strict=True)))
        raise UserError(
            f"mesh.{' x mesh.'.join(named)} is {' x '.join(map(str, named.values()))} = {math.prod(shape)}, "
            f"but JAX has {len(devices)} {devices[0].platform} device(s). The two must be equal."
        )
    if devices[0].platform != "tpu":
        return mesh_of(devices, shape)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if sizes.data % slices:
        raise UserError(f"Replicas span the {slices} slices, so mesh.data must be a multiple of {slices}.")
    if slices == 1:
        return mesh_of(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), shape)
    within = (sizes.data // slices, *shape[1:])
    across = (slices, 1, 1, 1, 1)
    arranged = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return mesh_of(arranged, shape)


def mesh_of(devices: Any, shape: tuple[int, ...]) -> Mesh:
    """Keeps the devices' order, so that one program can use arrays of two meshes made from them."""
    return Mesh(np.reshape(np.array(devices), shape), AXIS_NAMES)


def sharding(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    """Splits each dimension as its logical axis says. One that the devices do not divide stays whole."""

    def split(size: int, axis: str | None) -> tuple[str, ...] | None:
        names = _MESH_AXES[axis] if axis else None
        return names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None

    return NamedSharding(mesh, PartitionSpec(*(split(size, axis) for size, axis in zip(shape, axes, strict=False))))


def abstract_array(mesh: Mesh, shape: Sequence[int], dtype: DTypeLike, axes: Axes = ()) -> jax.ShapeDtypeStruct:
    """An array that does not exist yet. Dimensions past the given axes are not split."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding(mesh, shape, axes))


def constrain(array: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding(mesh, array.shape, axes))


def batch_shards(mesh: Mesh) -> int:
    return mesh.size // (mesh.shape["sequence"] * mesh.shape["tensor"])


def axis_sizes(shape: Mapping[str, int]) -> dict[str, int]:
    """The sizes to show to users. The axes of experts and sequences are left out unless they are in use."""
    return {name: size for name, size in shape.items() if name not in ("expert", "sequence") or size > 1}


def devices_in_words(mesh: Mesh) -> str:
    sizes = " x ".join(f"{name} {size}" for name, size in axis_sizes(mesh.shape).items())
    return f"{mesh.size} {mesh.devices.flat[0].device_kind} device(s) of {jax.process_count()} host(s): {sizes}"


def device_bytes(mesh: Mesh) -> int:
    """The memory of one device. Virtual CPU devices share the machine's."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return machine_bytes() // jax.local_device_count()
    chip = chip_of(device.device_kind) if device.platform == "tpu" else None
    if chip:  # The same figure for `plan` and `train`.
        return chip.memory
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if not limit:
        raise UserError(
            f"JAX does not report the {device.device_kind}'s memory, which is needed to size the run. "
            "If XLA_PYTHON_CLIENT_ALLOCATOR is set, unset it."
        )
    return limit


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))

"""Arrays that belong to a device and lie in its host's memory, where programs can read and write them."""

import os
from typing import Any

import jax
from jax.sharding import NamedSharding

HOST = "pinned_host"


class _OfAbsentGPU(NamedSharding):
    """JAX drops the memory kind of a sharding over absent GPUs, and would compile as if nothing were offloaded."""

    memory_kind = HOST
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def in_host_memory(split: NamedSharding) -> NamedSharding:
    moved = split.with_memory_kind(HOST)
    return moved if moved.memory_kind else _OfAbsentGPU(split.mesh, split.spec)


def is_in_host_memory(array: Any) -> bool:
    return array.sharding.memory_kind == HOST


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, jax.memory.Space.Device)


def machine_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allow_pinning_all_memory() -> None:
    """Call it before JAX starts. On a GPU it would stop at 64 GiB, which is Adam's state for 8.6 billion weights."""
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(machine_bytes() >> 30))

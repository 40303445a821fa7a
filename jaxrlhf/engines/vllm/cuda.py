"""The few calls of the CUDA driver and of NCCL that JAX does not offer. Its CUDA plug-in has loaded both."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrlhf.errors import RunError

_DRIVER = "libcuda.so.1"
_NCCL = "libnccl.so.2"
_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}  # ncclDataType_t
_SUM = 0
_DEFAULT_STREAM = None


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


_load = functools.cache(ctypes.CDLL)


def _call(library: str, function: str, *arguments: Any) -> None:
    """A plain number is a C `int`, so sizes and pointers must have their types."""
    try:
        status = getattr(_load(library), function)(*arguments)
    except OSError as error:
        raise RunError(f"{library} cannot be loaded: {error}.") from error
    if status:
        raise RunError(f"{function} of {library} failed with status {status}.")


def _use(device: Any) -> ctypes.c_int:
    """Makes it this thread's device, in the context that JAX uses."""
    handle = ctypes.c_int()
    context = ctypes.c_void_p()
    _call(_DRIVER, "cuDeviceGet", ctypes.pointer(handle), device.local_hardware_id)
    _call(_DRIVER, "cuDevicePrimaryCtxRetain", ctypes.pointer(context), handle)
    _call(_DRIVER, "cuCtxSetCurrent", context)
    return handle


def give_back_free_memory() -> None:
    """JAX's `cuda_async` allocator keeps what it has freed in each device's default pool."""
    jax.block_until_ready(jax.live_arrays())
    for device in jax.local_devices():
        pool = ctypes.c_void_p()
        _call(_DRIVER, "cuDeviceGetDefaultMemPool", ctypes.pointer(pool), _use(device))
        _call(_DRIVER, "cuCtxSynchronize")  # Until then, freed memory counts as used.
        _call(_DRIVER, "cuMemPoolTrimTo", pool, ctypes.c_size_t(0))


class Group:
    """Rank 0 of an NCCL communicator. The other ranks join it by its `id`."""

    def __init__(self) -> None:
        self._id = _UniqueId()
        self._communicator = ctypes.c_void_p()
        _call(_NCCL, "ncclGetUniqueId", ctypes.pointer(self._id))
        self.id = bytes(self._id)

    def join(self, device: Any, ranks: int) -> None:
        self._device = device
        _use(device)
        _call(_NCCL, "ncclCommInitRank", ctypes.pointer(self._communicator), ranks, self._id, 0)
        # Each of vLLM's workers begins by summing one float.
        self._in_place("ncclAllReduce", [jax.device_put(np.zeros(1, np.float32), device)], _SUM)

    def broadcast(self, arrays: Sequence[jax.Array]) -> None:
        self._in_place("ncclBroadcast", jax.device_put(arrays, self._device), 0)

    def abort(self) -> None:
        communicator = self._communicator
        self._communicator = ctypes.c_void_p()  # Another thread's next call is then refused, and reads no freed memory.
        if communicator:
            _call(_NCCL, "ncclCommAbort", communicator)

    def _in_place(self, function: str, arrays: Sequence[jax.Array], operation_or_root: int) -> None:
        """JAX knows nothing of NCCL's stream, so the arrays must be ready before it, and live until it is done."""
        _use(self._device)
        for array in jax.block_until_ready(arrays):
            buffer = ctypes.c_void_p(array.unsafe_buffer_pointer())
            described = ctypes.c_size_t(array.size), _TYPES[array.dtype.name]
            _call(_NCCL, function, buffer, buffer, *described, operation_or_root, self._communicator, _DEFAULT_STREAM)
        _call(_DRIVER, "cuStreamSynchronize", _DEFAULT_STREAM)

"""Tunes the C library's allocator for training on a CPU, and Python's garbage collector."""

import ctypes
import gc
import os
import platform

import jax

from jaxrlhf.runtime.attached import has_gpu_devices, has_tpu_devices

# The parameters of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8
_LARGE_BYTES = 512 << 20


def keep_freed_memory() -> None:
    """XLA allocates a program's working memory at each call, and glibc would fetch every page from the kernel anew.

    Large blocks are not kept: a thread that has another arena cannot reuse them, so they would exist twice.
    Call it before JAX starts its threads. It defers to a user who has tuned the allocator.
    """
    has_accelerator = has_tpu_devices() or has_gpu_devices()
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_accelerator
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if on_cpu and not is_tuned and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        if not mallopt(_MMAP_THRESHOLD, _LARGE_BYTES):  # Older versions refuse more than 32 MiB.
            mallopt(_MMAP_MAX, 0)


def collect_garbage_less_often() -> None:
    """A full collection visits every token of a step's episodes. By default a large step has several."""
    threshold = gc.get_threshold()[0]
    if threshold:  # At 0, collection is off.
        gc.set_threshold(max(threshold, 20_000))


def release_freed_memory() -> None:
    """Gives the pages of the heap's gaps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room(needed_bytes: int) -> None:
    """Releases freed memory before a large allocation, which seldom fits the gaps that earlier ones have left."""
    if needed_bytes > _LARGE_BYTES:
        release_freed_memory()

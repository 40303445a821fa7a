"""Tunes the C library's allocator for training on a CPU, and Python's garbage collector."""

import ctypes
import functools
import gc
import os
import platform

import jax

from jaxrlhf.runtime.attached import has_gpu_devices, has_tpu_devices

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_LARGE_BYTES = 512 << 20


def keep_freed_memory() -> None:
    """XLA allocates a program's working memory at each call, and glibc would fetch every page from the kernel anew.

    Call it before JAX starts its threads. It defers to a user who has tuned the allocator.
    """
    has_accelerator = has_tpu_devices() or has_gpu_devices()
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_accelerator
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if on_cpu and not is_tuned and platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def collect_garbage_less_often() -> None:
    """A full collection visits every token of a step's episodes. By default a large step has several."""
    if threshold := gc.get_threshold()[0]:  # 0 turns it off.
        gc.set_threshold(max(threshold, 20_000))


def release_freed_memory() -> None:
    """Gives the pages of the heap's gaps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room(program: str, needed_bytes: int) -> None:
    """Large arrays seldom fit the gaps that another program has left, so the two programs' memory would add up.

    A program that runs again and again keeps its pages, and so do small ones.
    """
    if needed_bytes > _LARGE_BYTES:
        _release_unless_repeated(program)


@functools.lru_cache(maxsize=1)
def _release_unless_repeated(program: str) -> None:
    release_freed_memory()

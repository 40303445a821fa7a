"""Fused attention against the plain kernel, gradients included, for each mask and head size."""

import importlib.metadata
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxrlhf.models.mixers.kernels import check_kernel

from benchmarks.gpu.outcomes import Figures, Skipped, require
from jaxrlhf import RunError
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.runtime.platform import platform_of

_PATTERNS = {"causal": Pattern(), "sliding": Pattern(window=40), "bidirectional": Pattern(causal=False)}


def compare(folder: Path, toy: bool) -> Figures:
    device = jax.local_devices()[0]
    kernel = "splash" if toy else "cudnn"  # A CPU interprets splash attention.
    sizes = [64] if toy else [size for size in (64, 128, 256) if size <= platform_of(device).largest_cudnn_head]
    if not sizes:
        raise Skipped(f"The {device.device_kind} is too old for cuDNN's attention.")
    differences, failures = {}, {}
    for size in sizes:
        for name, pattern in _PATTERNS.items():
            case = f"{name}, heads of {size}"
            try:
                differences[case] = check_kernel(kernel, pattern, 4, size, jnp.dtype("bfloat16"), device)
            except RunError as error:
                failures[case] = str(error)
    figures = {"kernel": kernel, "jax": importlib.metadata.version("jax"), "differences": differences}
    return require(not failures, f"It fails for: {'; '.join(failures)}.", figures | {"failures": failures})

"""A step's speed, and the arithmetic rate that `perf/mfu` is a share of."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrlhf.runtime.chips import chip_of
from jaxrlhf.runtime.context import Meter


def speed_metrics(meter: Meter, seconds: float, peak: float) -> dict[str, float]:
    return {
        "time/step": seconds,
        **{f"time/{phase}": spent for phase, spent in meter.seconds.items()},
        "perf/tokens_per_second": meter.tokens / seconds,
        "perf/mfu": meter.flops / seconds / peak,
        "perf/batch_fill": meter.filled / meter.slots if meter.slots else 1.0,
    }


def peak_flops(mesh: Mesh) -> float:
    """The whole mesh's rated speed, or else the measured speed of a large matrix product."""
    device = mesh.local_devices[0]
    chip = chip_of(device.device_kind)
    if chip:
        return chip.flops * mesh.size
    # Virtual CPU devices share their host's cores.
    return measured_flops(device) * (jax.process_count() if device.platform == "cpu" else mesh.size)


@functools.cache
def measured_flops(device: Any) -> float:
    size = 1024 if device.platform == "cpu" else 8192
    dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    multiply = jax.jit(jnp.matmul)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)

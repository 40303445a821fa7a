"""What the machine is, how fast it multiplies, and how much of its memory this process has used."""

import os
import platform
import resource
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np


def has_gpu() -> bool:
    """Asked in another process, as JAX would keep most of the GPU's memory."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    command = [sys.executable, "-c", "import jax; assert jax.devices()[0].platform == 'gpu'"]
    return subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cuda"}, capture_output=True).returncode == 0


def describe_host() -> str:
    if sys.platform != "linux":
        return f"{os.cpu_count()} cores of {platform.processor()}"
    names = [line.split(":")[1] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    return f"{len(os.sched_getaffinity(0))} cores of {names[0].strip() if names else platform.machine()}"


def matrix_rate(size: int = 2048) -> float:
    """The host's float32 FLOP/s in a large product, at best."""
    left, right, out = np.ones((3, size, size), np.float32)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(left, right, out=out), number=1, repeat=3))


def peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would start from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

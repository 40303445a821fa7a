"""Finds which accelerators this machine has, without starting JAX or asking the network."""

import glob
import importlib.metadata
import os
import shutil
import subprocess

from jaxrlhf.log import logger

# These keep libtpu from asking a cloud metadata server. On a pod they would keep the hosts from finding each other.
WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
}
# Or JAX's CUDA plugin would print a traceback for the libraries that a compiler does not need.
WITHOUT_A_GPU = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}


def has_tpu_devices() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def has_gpu_devices() -> bool:
    return any(map(os.path.exists, ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")))  # The last is WSL's.


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is not None:
        return [name.strip() for name in named.split(",") if name.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(number) for number in range(count)]


def warn_of_mixed_cuda() -> None:
    """Our extras exclude each other, but a later `pip install vllm` or `pip install torch` is not stopped by that."""
    packages = ("jax-cuda12-plugin", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
    if all(any(importlib.metadata.distributions(name=name)) for name in packages):
        logger.warning(
            "nvidia-nccl-cu12 and nvidia-nccl-cu13 are both installed, and one has overwritten the other's library. "
            "Use a new environment with the extra [cuda13], or give vLLM and PyTorch one of their own."
        )


def quiet_idle_plugins() -> None:
    """A compiler may be installed without its hardware, for `plan`. Call it before JAX starts."""
    variables: dict[str, str] = {}
    if not has_tpu_devices():
        variables |= WITHOUT_A_TPU
    if not has_gpu_devices():
        variables |= WITHOUT_A_GPU
    for name, value in variables.items():
        os.environ.setdefault(name, value)

"""Devices that are not attached. XLA compiles for them all the same."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import pxla
from jax.experimental import topologies

from jaxrlhf.commands.planning.machines import GPUS_PER_HOST, Machine
from jaxrlhf.errors import UserError

# Makes the GPU compiler pass over calls that it does not know, as the renamed ones of `absent_cudnn`.
GPU_COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
CUDNN_CALL = "absent_cudnn"


class _Processor(NamedTuple):
    capability: str
    cores: int
    float_units: int  # In each core.
    shared_memory: int  # Likewise.
    l2_cache: int
    gigahertz: float


_AMPERE = _Processor("major: 8", 108, 64, 164 << 10, 40 << 20, 1.41)
_HOPPER = _Processor("major: 9 feature_extension: ACCELERATED_FEATURES", 132, 128, 228 << 10, 50 << 20, 1.98)
_PROCESSORS = {"a100": _AMPERE, "a100-40gb": _AMPERE, "h100": _HOPPER, "h200": _HOPPER}


def absent_devices(machine: Machine) -> list[Any]:
    options: dict[str, Any]
    if machine.is_gpu:
        hosts = 1 if machine.size % GPUS_PER_HOST else machine.size // GPUS_PER_HOST
        layout = f"{hosts}x1x{machine.size // hosts}"
        options = {"platform": "cuda", "target_config": _target_config(machine), "topology": layout}
    else:
        options = {"platform": "tpu", "topology_name": machine.tpu_topology}
        if machine.is_torus:
            options["chip_config_name"] = "megacore"
    try:
        return topologies.get_topology_desc(**options).devices
    except (RuntimeError, NotImplementedError) as error:
        compiler = "GPU" if machine.is_gpu else "TPU"
        extra = "cuda-compiler" if machine.is_gpu else "tpu"
        raise UserError(
            f"`plan` needs the {compiler} compiler: install jaxrlhf with the extra [{extra}], on Linux. ({error})"
        ) from error


def _target_config(machine: Machine) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    chip = machine.chip
    processor = _PROCESSORS[machine.kind]
    return f"""
        gpu_device_info {{
            cuda_compute_capability {{ {processor.capability} }}
            core_count: {processor.cores} fpus_per_core: {processor.float_units} clock_rate_ghz: {processor.gigahertz}
            device_memory_size: {chip.memory} memory_bandwidth: {int(chip.memory_bandwidth)}
            l2_cache_size: {processor.l2_cache} shared_memory_per_core: {processor.shared_memory}
            shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {processor.shared_memory - 1024}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "12.9.0" runtime_version: "12.9.0"
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{chip.device_kinds[0]}"
    """


def absent_host_memory() -> contextlib.AbstractContextManager[Any]:
    """Skips JAX's check of the memory kinds of a program's outputs, which absent GPUs cannot report."""
    return mock.patch.object(pxla, "get_out_shardings_from_executable", return_value=None)


@contextlib.contextmanager
def absent_cudnn(capability: str) -> Iterator[None]:
    """Lets JAX trace cuDNN's attention for a card of this compute capability, with neither of them present.

    cuDNN cannot build its kernel without a driver, so the call is renamed. Its operands and results stay the real ones.
    """
    real_name = cudnn.get_custom_call_name
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda least: float(capability) >= float(least),
        is_cuda_compute_capability_equal=lambda other: float(capability) == float(other),
        get_custom_call_name=lambda *args, **kwargs: real_name(*args, **kwargs).replace("__cudnn$", f"{CUDNN_CALL}_"),
    ):
        yield

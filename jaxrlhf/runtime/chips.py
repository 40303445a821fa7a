"""The makers' figures for each accelerator that we can plan for."""

from typing import NamedTuple

_GIB = 1 << 30


class Chip(NamedTuple):
    device_kinds: tuple[str, ...]  # As JAX reports them.
    memory: int  # In bytes. Of a TPU, what programs can use; of a GPU, what CUDA reports.
    flops: float  # A second, in dense bfloat16 products.
    memory_bandwidth: float  # Bytes a second.
    link_bandwidth: float  # Bytes a second that it can receive from other chips, over all its links.
    launch_seconds: float = 0  # The least that a kernel takes. A TPU runs a whole program as one.
    wait_seconds: float = 0  # The least that it takes to tell the host a value, and get the next kernel.


TPUS = {
    "v4": Chip(("TPU v4",), int(30.75 * _GIB), 275e12, 1200e9, 300e9),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), int(15.75 * _GIB), 197e12, 819e9, 200e9),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95 * _GIB, 459e12, 2765e9, 600e9),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), int(31.25 * _GIB), 918e12, 1640e9, 448e9),
}
_CUDA = 1e-6, 5e-6  # Launch and wait times. These are round figures below what is usually seen, not the makers'.
# The SXM forms, which eight-card machines have.
GPUS = {
    "a100": Chip(("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 85_100_068_864, 312e12, 2039e9, 300e9, *_CUDA),
    "a100-40gb": Chip(
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), 42_298_834_944, 312e12, 1555e9, 300e9, *_CUDA
    ),
    "h100": Chip(("NVIDIA H100 80GB HBM3",), 84_942_979_072, 989e12, 3352e9, 450e9, *_CUDA),
    "h200": Chip(("NVIDIA H200", "NVIDIA H200 141GB HBM3e"), 150_109_880_320, 989e12, 4800e9, 450e9, *_CUDA),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in (*TPUS.values(), *GPUS.values()) if device_kind in chip.device_kinds), None)

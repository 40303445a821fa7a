"""Counts what a compiled program makes one chip do. XLA's own analysis counts a loop once, or gives nothing at all."""

import collections
import math
import re
from dataclasses import astuple, dataclass, replace

import numpy as np

from jaxrlhf.commands.planning.absent import CUDNN_CALL
from jaxrlhf.commands.planning.hlo import Computation, Instruction, Module, parse_module
from jaxrlhf.engines.jax.backend import OWN_PAGES, SHARED_PAGES
from jaxrlhf.engines.jax.decoding import DECODE_LOOP
from jaxrlhf.kernels.attention.plain import KEY_LOOP
from jaxrlhf.kernels.costs import COST_PATTERN, PER_CALL, PER_KEY, PER_PAGE
from jaxrlhf.kernels.grouped.plain import TILE_LOOP
from jaxrlhf.kernels.paged.plain import PAGE_LOOP
from jaxrlhf.models.logprobs import CHUNK_LOOP
from jaxrlhf.models.mixers.delta_tree import PIECE_LOOP
from jaxrlhf.runtime.chips import Chip

_OPEN_LOOP = rf'op_name="[^"]*({CHUNK_LOOP}|{KEY_LOOP}|{DECODE_LOOP}|{PAGE_LOOP})\)*/while"'
_PAGES = rf'op_name="[^"]*({OWN_PAGES}|{SHARED_PAGES})'
_KERNEL_CALL = r'custom_call_target="(mosaic_gpu|tpu_custom_call)'
_MOVE_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_ELEMENT_FOR_ELEMENT = {"bitcast", "reshape", "convert", "transpose", "copy"}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERANDS = {"dynamic-update-slice": 1, "scatter": 2}  # These write into their first operand.
_SPLASH_PRODUCTS = {"fwd": 2, "dq": 3, "dkv": 4}


@dataclass(frozen=True, order=True)
class Work:
    flops: float = 0  # In products, attention's included.
    bytes_moved: float = 0  # What kernels read from the chip's memory and write to it.
    collective_bytes: float = 0  # What the chip must at least receive from others.
    launches: float = 0  # Of kernels.
    host_waits: float = 0  # A GPU stands still while the host reads whether a loop goes on, or which branch to take.

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(times * count for count in astuple(self)))

    def least_seconds(self, chip: Chip) -> float:
        """If arithmetic, memory, links and launches all ran at their full speeds, and overlapped fully."""
        busy = max(
            self.flops / chip.flops,
            self.bytes_moved / chip.memory_bandwidth,
            self.collective_bytes / chip.link_bandwidth,
            self.launches * chip.launch_seconds,
        )
        return busy + self.host_waits * chip.wait_seconds


# By the name of the loop whose length the data decides, and under CALL for what lies outside those. A loop within
# another counts for each turn of its own in one turn of the other.
Counts = collections.defaultdict[str, Work]
CALL = PER_CALL
_LAUNCH = Work(launches=1)
_WAIT = Work(host_waits=1)


def count_work(text: str, *, needs_host: bool = False) -> Counts:
    """A GPU `needs_host` for its loops and branches, unless the program is one CUDA graph."""
    module = parse_module(text)
    counts = _of_computation(module, module.entry)
    if needs_host:
        return counts
    return Counts(Work, {name: replace(work, host_waits=0) for name, work in counts.items()})


def _of_computation(module: Module, computation: Computation) -> Counts:
    counts = Counts(Work)
    for instruction in computation.instructions:
        for name, work in work_of(module, instruction).items():
            counts[name] += work
    return counts


def work_of(module: Module, instruction: Instruction) -> dict[str, Work]:
    def inner(*keys: str) -> list[Counts]:
        return [_of_computation(module, called) for called in module.called(instruction, *keys)]

    opcode = instruction.opcode
    if opcode in _MOVE_NOTHING or opcode.endswith(("-done", "-update")) or "AllocateBuffer" in instruction.attributes:
        return {}
    if opcode == "while":
        [turn] = inner("body")
        turn[CALL] += Work() if "known_trip_count" in instruction.attributes else _WAIT
        loop = instruction.attribute(_OPEN_LOOP)
        if loop:
            loop = instruction.attribute(_PAGES) or loop
            return {loop if name == CALL else name: work for name, work in turn.items()}
        return {name: work * _length(module, instruction) for name, work in turn.items()}
    if opcode == "conditional":
        branches = inner("branch_computations", "true_computation", "false_computation")
        cheapest = min(branches, key=lambda own: own[CALL])
        return cheapest | {CALL: cheapest[CALL] + _WAIT}
    if opcode in ("call", "call-start", "async-start"):
        return inner("to_apply", "calls")[0]
    if opcode in ("fusion", "fusion-start"):
        [fused] = module.called(instruction, "calls")
        within = _of_computation(module, fused)[CALL]
        moved = _bytes_read(fused) + _bytes_written(fused.root)
        return {CALL: Work(within.flops, moved, within.collective_bytes) + _LAUNCH}
    received = _received(instruction)
    if received is not None:
        return {CALL: Work(collective_bytes=received) + _LAUNCH}
    if opcode.endswith("-start"):  # A copy beside other work, whose result repeats its operand.
        return {CALL: _LAUNCH}
    if opcode == "custom-call":
        kernel = _of_library_attention(instruction) or _of_costed_kernel(instruction)
        if kernel:
            return kernel | {CALL: kernel.get(CALL, Work()) + _LAUNCH}
    read = sum(operand.bytes * _share_read(instruction, place) for place, operand in enumerate(instruction.operands))
    return {CALL: Work(_flops(instruction), read + _bytes_written(instruction)) + _LAUNCH}


def _of_costed_kernel(call: Instruction) -> dict[str, Work]:
    if not call.attribute(_KERNEL_CALL):
        return {}
    cost = re.search(COST_PATTERN, call.attributes)
    if not cost:
        return {}
    unit, flops, moved = cost.groups()
    if unit == PER_PAGE:
        unit = call.attribute(_PAGES) or unit
    return {unit: Work(int(flops), int(moved))}


def _of_library_attention(call: Instruction) -> dict[str, Work]:
    cudnn_target = call.attribute(rf'custom_call_target="({CUDNN_CALL}[^"]*)"')
    splash_kernel = re.search(r"splash_mqa_(fwd|dq|dkv)", call.name + call.attributes)
    if cudnn_target:
        products = 5 if cudnn_target.endswith("Backward") else 2
    elif splash_kernel:
        products = _SPLASH_PRODUCTS[splash_kernel[1]]
    else:
        return {}
    queries = next(array for operand in call.operands for array in operand.results if array.dtype in ("bf16", "f32"))
    # It reads little of the keys and the mask that it is given, so only the queries and outputs count.
    return {CALL: Work(bytes_moved=2 * queries.size * queries.bits // 8), PER_KEY: Work(2 * products * queries.size)}


def _length(module: Module, loop: Instruction) -> int:
    """The length of a scan. Where the compiler does not state it, it is the one number in the loop's condition."""
    usual = loop.attribute(rf'op_name="[^"]*(?:{TILE_LOOP}|{PIECE_LOOP})(\d+)\)*/while"')
    if usual:
        return int(usual)
    stated = loop.attribute(r'"known_trip_count":\{"n":"(\d+)"')
    if stated:
        return int(stated)
    [condition] = module.called(loop, "condition")
    limits = [int(i.literal) for i in condition.instructions if i.opcode == "constant" and i.literal.isdecimal()]
    return limits[0] if len(limits) == 1 else 1


def _received(instruction: Instruction) -> float | None:
    """The bytes that a collective receives, or None for other instructions. A ring's all-reduce may take twice this."""
    given = sum(operand.bytes for operand in instruction.operands)
    kind = instruction.opcode.removesuffix("-start")
    if kind in ("all-gather", "reduce-scatter"):
        result = instruction.bytes - (given if kind != instruction.opcode else 0)  # A start repeats its operands.
        return abs(result - given)
    return {"all-reduce": given, "collective-permute": given, "all-to-all": given / 2}.get(kind)


def _share_read(instruction: Instruction, place: int) -> float:
    if place == 0 and instruction.opcode in _READ_A_PART:
        return min(instruction.bytes / max(instruction.operands[0].bytes, 1), 1)
    return 0 if place == 0 and instruction.opcode in _UPDATE_OPERANDS else 1


def _bytes_read(fused: Computation) -> float:
    """A fusion that slices one layer from a stack, or adds one token to a cache, leaves the rest alone."""
    shares = {fused.root.name: 1.0}
    for user in reversed(fused.instructions):
        for place, operand in enumerate(user.operands):
            share = shares.get(user.name, 0) if user.opcode in _ELEMENT_FOR_ELEMENT else _share_read(user, place)
            shares[operand.name] = min(shares.get(operand.name, 0) + share, 1)
    return sum(i.bytes * shares.get(i.name, 0) for i in fused.instructions if i.opcode == "parameter")


def _bytes_written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, result.operands))
    if result.opcode in _UPDATE_OPERANDS:
        return result.operands[_UPDATE_OPERANDS[result.opcode]].bytes
    return result.bytes


def _flops(instruction: Instruction) -> float:
    target = instruction.attribute(r'custom_call_target="([^"]*)"') or ""
    if instruction.opcode == "dot" or target.startswith("__cublas"):
        summed = instruction.attribute(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)') or ""
        left = instruction.operands[0].results[0].shape
        return 2 * instruction.results[0].size * math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed))
    return _convolution_flops(instruction) if instruction.opcode == "convolution" else 0


def _convolution_flops(instruction: Instruction) -> float:
    """The TPU compiler writes products as convolutions. Batch axes become windows in which few places meet an input."""
    labels = re.split("_|->", instruction.attribute(r"dim_labels=([\w>-]+)") or "")
    arrays = [operand.results[0] for operand in instruction.operands] + instruction.results
    left, right, out = (dict(zip(names, array.shape, strict=True)) for names, array in zip(labels, arrays, strict=True))
    window = dict(field.split("=") for field in (instruction.attribute(r"window=\{([^}]*)\}") or "").split())
    flops = 2 * out["b"] * out["f"] * right["i"]
    for axis in range(len(out) - 2):
        own = {name: int(values.split("x")[axis].partition("_")[0]) for name, values in window.items()}
        outputs, taps = np.ogrid[: out[str(axis)], : own["size"]]
        places = outputs * own.get("stride", 1) + taps * own.get("rhs_dilate", 1) - own.get("pad", 0)
        source, gap = np.divmod(places, own.get("lhs_dilate", 1))
        flops *= int(((gap == 0) & (source >= 0) & (source < left[str(axis)])).sum())
    return flops

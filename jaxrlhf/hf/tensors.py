"""Reads safetensors files through Orbax, and expands FP8 and MXFP4. A host reads only what its own devices hold."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from orbax.checkpoint import v1 as ocp

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families.family import Family
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.names import is_buffer, standard_name
from jaxrlhf.log import mute_orbax
from jaxrlhf.runtime.mesh import Axes, abstract_array

mute_orbax("over-read")  # One small tensor from each layer is a scattered read.

_FP8_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = ("activation_scale", "input_scale")
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # The magnitudes of a 4-bit float, whose highest bit is the sign.


class StoredTensor(NamedTuple):
    file: epath.Path
    name: str  # As the file spells it.
    shape: tuple[int, ...]
    dtype: jax.typing.DTypeLike
    quantized: tuple["StoredTensor", ...] = ()  # Its codes and scales, if the files hold those in its place.
    block: tuple[int, ...] | None = None  # The shape of the block that one FP8 scale covers.

    @property
    def is_value_head(self) -> bool:
        """Whether it has a name that TRL or OpenRLHF gives to a value head."""
        return self.name.startswith(("v_head.", "value_head."))


def _safetensors() -> ocp.Context:
    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    return context


def list_tensors(files: ModelFiles, family: Family) -> dict[str, StoredTensor]:
    """What the files hold, by standard name, from their headers alone."""
    tensors = {}
    for file in files.weight_files:
        try:
            with _safetensors():
                header = ocp.metadata(file).metadata
        except (ValueError, OSError, MemoryError, OverflowError) as error:
            raise UserError(f"{file} is not a whole safetensors file. Download or copy it again.") from error
        for name, tensor in header.items():
            if not is_buffer(name):
                tensors[name] = StoredTensor(file, name, tuple(tensor.shape), tensor.dtype)
    quantization = (files.read_json("config.json") or {}).get("quantization_config")
    if quantization:
        groups = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        blocks = [quantization.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
        first_block = next((tuple(block) for block in blocks if block), None)
        tensors = _with_scales_folded_in(tensors, first_block)
    return {standard_name(family, name): tensor for name, tensor in tensors.items()}


def _with_scales_folded_in(stored: dict[str, StoredTensor], block: tuple[int, ...] | None) -> dict[str, StoredTensor]:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, codes in stored.items():
        whole = name.removesuffix("_blocks")
        if name.endswith("_blocks") and f"{whole}_scales" in stored:
            experts, outputs, blocks, size = codes.shape
            parts = tensors.pop(name), tensors.pop(f"{whole}_scales")
            tensors[whole] = StoredTensor(codes.file, whole, (experts, 2 * blocks * size, outputs), jnp.bfloat16, parts)
        elif str(codes.dtype).startswith("float8"):
            scales = [tensors.pop(name + end) for end in _FP8_SCALES if name + end in tensors]
            if not scales:
                raise UserError(f"{codes.file} has {name} in FP8, but no scales for it.")
            tensors[name] = codes._replace(dtype=jnp.bfloat16, quantized=(codes, scales[0]), block=block)
    return tensors


def read_tensors(tensors: list[tuple[StoredTensor, Axes]], mesh: Mesh) -> list[jax.Array]:
    """Reads the tensors, each split along its logical axes. Quantised ones are expanded."""

    def as_held(tensor: StoredTensor, axes: Axes) -> tuple[StoredTensor, Axes]:
        codes = tensor.quantized[0] if tensor.quantized else tensor
        if codes.dtype == jnp.uint8:  # MXFP4 is stored transposed.
            axes = (*axes[:1], *reversed(axes[1:]))
        return codes, axes

    def expanded(tensor: StoredTensor, array: jax.Array) -> jax.Array:
        if not tensor.quantized:
            return array
        if array.dtype == jnp.uint8:
            return _expand_mxfp4(array, next(scales))
        return _expand_fp8(array, next(scales), tensor.block)

    arrays = _read([as_held(*each) for each in tensors], mesh)
    scales = iter(_read([(tensor.quantized[1], ()) for tensor, _ in tensors if tensor.quantized], mesh))
    return [expanded(tensor, array) for (tensor, _), array in zip(tensors, arrays, strict=True)]


def _read(tensors: list[tuple[StoredTensor, Axes]], mesh: Mesh) -> list[jax.Array]:
    by_file: dict[epath.Path, dict[str, jax.ShapeDtypeStruct]] = collections.defaultdict(dict)
    for tensor, axes in tensors:
        by_file[tensor.file][tensor.name] = abstract_array(mesh, tensor.shape, tensor.dtype, axes)
    arrays = {}
    for file, wanted in by_file.items():
        try:
            with _safetensors():
                arrays[file] = ocp.load(file, wanted)
        except ValueError as error:
            raise UserError(f"Cannot read {file}: {error}") from error
    return [arrays[tensor.file][tensor.name] for tensor, _ in tensors]


@functools.partial(jax.jit, static_argnums=2)
def _expand_fp8(codes: jax.Array, scales: jax.Array, block: tuple[int, ...] | None) -> jax.Array:
    """Multiplies the codes by their scales: one for each block of the last two axes, for each row, or for all."""
    scales = scales.astype(jnp.float32).reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for axis in (-2, -1):
        size, rest = divmod(codes.shape[axis], scales.shape[axis])
        if block and scales.shape[axis] > 1:
            size = block[axis]
        elif rest:
            raise UserError(f"FP8 scales of shape {scales.shape} do not fit {codes.shape}, and no block size is given.")
        scales = scales.take(jnp.arange(codes.shape[axis]) // size, axis=axis)
    return codes.astype(jnp.float32) * scales


@jax.jit
def _expand_mxfp4(blocks: jax.Array, exponents: jax.Array) -> jax.Array:
    """From [experts, outputs, blocks, 16] bytes, with the low half of each first, to [experts, inputs, outputs]."""
    codes = jnp.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*blocks.shape[:-1], -1).astype(jnp.int32)
    magnitudes = jax.lax.select_n(codes & 7, *(jnp.full(codes.shape, level, jnp.float32) for level in _E2M1))
    values = jnp.ldexp(jnp.where(codes > 7, -magnitudes, magnitudes), exponents[..., None].astype(jnp.int32) - 127)
    return values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2).astype(jnp.bfloat16)  # This cast is exact.

"""Reads safetensors files through Orbax. Each host reads only the bytes that its own devices hold."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from orbax.checkpoint import v1 as ocp

from jaxrlhf.errors import UserError
from jaxrlhf.hf.expansion import expand_fp8, expand_mxfp4
from jaxrlhf.hf.families.family import Family
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.names import is_buffer, standard_name
from jaxrlhf.log import mute_orbax
from jaxrlhf.runtime.mesh import Axes, abstract_array

mute_orbax("over-read")  # One small tensor from each layer is a scattered read.

_FP8_SCALES, _ACTIVATION_SCALES = ("_scale_inv", "_scale"), ("activation_scale", "input_scale")


class StoredTensor(NamedTuple):
    file: epath.Path
    name: str  # As the file spells it.
    shape: tuple[int, ...]
    dtype: jax.typing.DTypeLike
    quantized: tuple["StoredTensor", ...] = ()  # Its codes and scales, if the files hold those in its place.
    block: tuple[int, ...] | None = None  # That an FP8 scale serves.

    @property
    def is_value_head(self) -> bool:
        """As TRL and OpenRLHF store one."""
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
    if quantization := (files.read_json("config.json") or {}).get("quantization_config"):
        groups = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        blocks = [quantization.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
        tensors = _with_scales_folded_in(tensors, next((tuple(block) for block in blocks if block), None))
    return {standard_name(family, name): tensor for name, tensor in tensors.items()}


def _with_scales_folded_in(stored: dict[str, StoredTensor], block: tuple[int, ...] | None) -> dict[str, StoredTensor]:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, codes in stored.items():
        if name.endswith("_blocks") and (whole := name.removesuffix("_blocks")) + "_scales" in stored:
            experts, outputs, blocks, size = codes.shape
            parts = tensors.pop(name), tensors.pop(f"{whole}_scales")
            tensors[whole] = StoredTensor(codes.file, whole, (experts, 2 * blocks * size, outputs), jnp.bfloat16, parts)
        elif str(codes.dtype).startswith("float8"):
            if not (scales := [tensors.pop(name + end) for end in _FP8_SCALES if name + end in tensors]):
                raise UserError(f"{codes.file} has {name} in FP8, but no scales for it.")
            tensors[name] = codes._replace(dtype=jnp.bfloat16, quantized=(codes, scales[0]), block=block)
    return tensors


def read_tensors(tensors: list[tuple[StoredTensor, Axes]], mesh: Mesh) -> list[jax.Array]:
    """Each is split along its logical axes. Quantised ones come expanded."""

    def as_held(tensor: StoredTensor, axes: Axes) -> tuple[StoredTensor, Axes]:
        codes = tensor.quantized[0] if tensor.quantized else tensor
        return codes, (*axes[:1], *axes[:0:-1]) if codes.dtype == jnp.uint8 else axes  # MXFP4 is stored transposed.

    def expanded(tensor: StoredTensor, array: jax.Array) -> jax.Array:
        if not tensor.quantized:
            return array
        if array.dtype == jnp.uint8:
            return expand_mxfp4(array, next(scales))
        return expand_fp8(array, next(scales), tensor.block)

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

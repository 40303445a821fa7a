"""Reads safetensors files through Orbax. Each host reads only the bytes that its own devices hold."""

import collections
from typing import NamedTuple

import jax
from etils import epath
from jax.sharding import Mesh
from orbax.checkpoint import v1 as ocp

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families import Family
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.names import is_buffer, standard_name
from jaxrlhf.log import mute_orbax
from jaxrlhf.runtime.mesh import Axes, abstract_array

mute_orbax("over-read")  # One small tensor from each layer is a scattered read.


class StoredTensor(NamedTuple):
    file: epath.Path
    name: str  # As the file spells it.
    shape: tuple[int, ...]
    dtype: jax.typing.DTypeLike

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
                tensors[standard_name(family, name)] = StoredTensor(file, name, tuple(tensor.shape), tensor.dtype)
    return tensors


def read_tensors(tensors: list[StoredTensor], mesh: Mesh, axes: Axes) -> list[jax.Array]:
    by_file: dict[epath.Path, dict[str, jax.ShapeDtypeStruct]] = collections.defaultdict(dict)
    for tensor in tensors:
        by_file[tensor.file][tensor.name] = abstract_array(mesh, tensor.shape, tensor.dtype, axes)
    arrays = {}
    for file, wanted in by_file.items():
        try:
            with _safetensors():
                arrays.update(ocp.load(file, wanted))
        except ValueError as error:
            raise UserError(f"Cannot read {file}: {error}") from error
    return [arrays[tensor.name] for tensor in tensors]

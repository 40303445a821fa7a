"""Writes a model's weights as Hugging Face tensors: whole, or as a PEFT adapter."""

import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from jaxrlhf.errors import UserError
from jaxrlhf.hf import names
from jaxrlhf.hf.adapters import peft_settings
from jaxrlhf.hf.description import changed, write_files, write_json
from jaxrlhf.hf.families.family import Tensors
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.tensors import StoredTensor, read_tensors
from jaxrlhf.models.network import Network, Weights, is_adapter
from jaxrlhf.models.quantization import dequantize
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.mesh import sharding

SHARD_BYTES = 2 << 30  # A host holds one shard at a time, and one layer's experts.


@dataclasses.dataclass(frozen=True)
class UnreadWeight:
    """Stands in for a weight that is still in its file. `read` takes a layer, or None for a weight that has none."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[int | None], Any]


def write_model(
    out: epath.Path,
    description: dict[str, bytes],
    folder: ModelFolder,
    network: Network,
    weights: Weights,
    carried: Sequence[StoredTensor],
    *,
    dtype: str = "float32",
    as_adapter: bool = False,
) -> None:
    """Writes the weights, then the files in `description`. All hosts call it, and the leader writes."""
    if network.head.kind == "mlp":
        raise UserError("Transformers has no classifier with an MLP head. Only head='linear' can be exported.")
    if as_adapter and network.adapters and folder.architecture != folder.stored:
        raise UserError(
            "With resized embeddings or fewer layers, the adapter would not fit its base. Export it merged."
        )
    hosts.on_leader(lambda: out.mkdir(parents=True, exist_ok=True))
    tensors = HubTensors(folder, network, dtype)
    if as_adapter:
        write_adapter(out, tensors, weights)
    else:
        write_weights(out, [*tensors.merged(weights), *tensors.unchanged(carried)])

    def finish() -> None:
        # The config goes last: a folder that has one is complete.
        write_files(out, {name: content for name, content in description.items() if name != "config.json"})
        if as_adapter:  # With a config beside it, Transformers would look for whole weights here.
            return
        changes = folder.changed_settings | {"dtype": dtype, "torch_dtype": dtype}
        write_json(out / "config.json", changed(json.loads(description["config.json"]), changes))

    hosts.on_leader(finish)


# A tensor's Hugging Face name, its size in bytes, and a function that brings it to the host. All hosts call it.
Tensor = tuple[str, int, Callable[[], np.ndarray]]


class HubTensors:
    """A network's weights as Hugging Face tensors, gathered or read one at a time."""

    def __init__(self, folder: ModelFolder, network: Network, dtype: str) -> None:
        self.folder = folder
        self.network = network
        self._dtype = jnp.dtype(dtype)
        self._gather = jax.jit(self._compute, static_argnums=(2, 3), out_shardings=sharding(network.mesh, (), ()))

    def merged(
        self, weights: Weights, only: Collection[str] | None = None, *, on_device: bool = False
    ) -> Iterator[Tensor]:
        """The whole model, or some modules. Adapters are added to their base weights, expanded if quantised.

        With `on_device`, each tensor stays on this host's first device.
        """
        for name in self.network.shapes:
            module, _, leaf = name.rpartition(".")
            if only is not None and self.network.described[name].module not in only:
                continue
            if leaf in ("weight", "codes"):
                leaves = ("weight", "codes", "scales", "lora_a", "lora_b")
                yield from self._each_layer(name, {key: weights.get(f"{module}.{key}") for key in leaves}, on_device)
            elif leaf != "scales" and not is_adapter(name):
                yield from self._each_layer(name, {"weight": weights[name]}, on_device)

    def adapter(self, weights: Weights) -> Iterator[Tensor]:
        for name in self.network.shapes:
            if is_adapter(name) or name.startswith("head."):
                for tensor, size, fetch in self._each_layer(name, {"weight": weights[name]}):
                    yield names.peft_name(tensor), size, fetch
        whole = self.network.adapters.saved_whole if self.network.adapters else ()
        tensors = list(self.merged(weights, only=whole))
        if "unembedding" in whole and self.network.head.kind == "language":
            tensors += self.tied_head(tensors)
        yield from ((names.peft_name(tensor), size, fetch) for tensor, size, fetch in tensors)

    def tied_head(self, tensors: list[Tensor]) -> list[Tensor]:
        """The embedding among these tensors, under the output head's name. Empty if the two are not tied."""
        if not self.network.architecture.tied_embeddings:
            return []
        family = self.folder.family
        [embedding] = names.Stored.of(family, self.network.described["embedding.weight"]).all_names
        return [
            (f"{family.modules['unembedding']}.weight", size, fetch)
            for name, size, fetch in tensors
            if name == embedding
        ]

    def unchanged(self, tensors: Sequence[StoredTensor]) -> Iterator[Tensor]:
        def fetch(tensor: StoredTensor) -> np.ndarray:
            return np.asarray(read_tensors([(tensor, ())], self.network.mesh)[0], tensor.dtype)

        for tensor in tensors:
            size = math.prod(tensor.shape) * jnp.dtype(tensor.dtype).itemsize
            yield tensor.name, size, functools.partial(fetch, tensor)

    def _each_layer(self, name: str, parts: Weights, on_device: bool = False) -> Iterator[Tensor]:
        weight = self.network.described[name]
        stored = names.Stored.of(self.folder.family, weight)
        parts = {key: part for key, part in parts.items() if part is not None}
        # Rounding a router, or the rate at which a state decays, would change the model by more than a rounding.
        is_precise = weight.precise and weight.layers and "codes" not in parts
        form = stored.form.unnamed()
        dtype = jnp.dtype(jnp.float32) if is_precise else self._dtype
        held: dict[int | None, Any] = {}  # A layer's experts are gathered once, and taken one by one.

        def gather(row: int | None) -> jax.Array:
            if isinstance(parts.get("weight", parts.get("codes")), UnreadWeight):
                return self._gather({key: part.read(row) for key, part in parts.items()}, None, form, dtype)
            return self._gather(parts, None if row is None else np.int32(row), form, dtype)

        def fetch(row: int | None, index: int) -> np.ndarray:
            if row not in held:
                held[row] = gather(row).addressable_data(0) if on_device else np.asarray(gather(row))
            tensor = held[row][index]
            if index + 1 == len(held[row]):
                del held[row]
            return tensor if on_device else np.ascontiguousarray(tensor)

        layer_axes = 1 if weight.layers else 0
        shapes = {key: jax.ShapeDtypeStruct(x.shape[layer_axes:], x.dtype) for key, x in parts.items()}
        described = self._gather.eval_shape(shapes, None, form, dtype)
        size = math.prod(described.shape[1:]) * described.dtype.itemsize
        rows: Iterable[tuple[int | None, int | None]] = enumerate(weight.layers) if weight.layers else [(None, None)]
        for row, layer in rows:
            for index, tensor in enumerate(stored.names(layer)):
                yield tensor, size, functools.partial(fetch, row, index)

    def _compute(self, parts: Weights, row: jax.Array | None, form: Tensors, dtype: Any) -> jax.Array:
        parts = {key: part if row is None else part[row] for key, part in parts.items()}
        weight = dequantize(parts["codes"], parts["scales"], jnp.float32) if "codes" in parts else parts["weight"]
        if self.network.adapters and "lora_a" in parts:
            a = parts["lora_a"]
            b = parts["lora_b"]
            b = b.reshape(*a.shape[:-2], -1, b.shape[-1])  # An expert's two halves share their first factor.
            change = jnp.matmul(b, a, precision="highest").reshape(weight.shape)
            weight = weight.astype(jnp.float32) + self.network.adapters.scale * change
        return names.to_theirs(form, weight).astype(dtype)


def write_weights(out: epath.Path, tensors: Iterable[Tensor]) -> None:
    shards: list[list[Tensor]] = [[]]
    for tensor in tensors:
        _, tensor_bytes, _ = tensor
        shard_bytes = sum(size for _, size, _ in shards[-1])
        if shards[-1] and shard_bytes + tensor_bytes > SHARD_BYTES:
            shards.append([])
        shards[-1].append(tensor)
    if len(shards) == 1:
        write_safetensors(out / "model.safetensors", shards[0])
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(out / file, shard)
        files |= {name: file for name, _, _ in shard}
    index = {"metadata": {"total_size": sum(size for shard in shards for _, size, _ in shard)}, "weight_map": files}
    hosts.on_leader(lambda: write_json(out / "model.safetensors.index.json", index))


def write_adapter(out: epath.Path, tensors: HubTensors, weights: Weights) -> None:
    network = tensors.network
    if network.adapters is None:
        raise UserError("This model was trained in full, so it has no adapter to export.")
    write_safetensors(out / "adapter_model.safetensors", list(tensors.adapter(weights)))
    settings = peft_settings(tensors.folder, network.adapters, is_classifier=network.head.kind != "language")
    hosts.on_leader(lambda: write_json(out / "adapter_config.json", settings))


def write_safetensors(file: epath.Path, tensors: list[Tensor]) -> None:
    fetched = {}
    for fetch in dict.fromkeys(fetch for _, _, fetch in tensors):  # A tied embedding stands under two names.
        array = fetch()
        fetched[fetch] = array if hosts.is_leader() else np.empty(0, array.dtype)
    arrays = {name: fetched[fetch] for name, _, fetch in tensors}

    def write() -> None:
        if "://" not in str(file):
            safetensors.numpy.save_file(arrays, file, {"format": "pt"})
            return
        with tempfile.TemporaryDirectory() as scratch:  # An upload from memory would hold the shard three times.
            draft = epath.Path(scratch) / file.name
            safetensors.numpy.save_file(arrays, draft, {"format": "pt"})
            draft.copy(file, overwrite=True)

    hosts.on_leader(write)

"""A transformer without its weights: their names, shapes and shardings, and which of them train."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import RECURRENT_SPACING, BatchShape
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.block import Block
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.feedforward.router import Router
from jaxrlhf.models.heads import Head
from jaxrlhf.models.layers import Linear, Matrices
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.runtime.mesh import Axes, abstract_array

# By dotted name, such as "layers.attention.query.weight". Checkpoints store these names.
Weights = dict[str, Any]
Shapes = dict[str, jax.ShapeDtypeStruct]

EMBEDDINGS = ("embedding", "unembedding")
ROUTED_EXPERTS = ("layers.experts.down", "layers.experts.up")


@dataclass(frozen=True)
class Adapters:
    """Low-rank adapters on some of the layers' matrices, which are named as in "layers.mlp.up"."""

    rank: int
    scale: float
    modules: tuple[str, ...]
    saved_whole: tuple[str, ...] = ()  # Modules whose weights are the adapter's own, as PEFT's `modules_to_save`.
    trains_embeddings: bool = False

    @property
    def on_experts(self) -> bool:
        return any(module in self.modules for module in ROUTED_EXPERTS)

    def trains(self, name: str) -> bool:
        is_embedding = name.rpartition(".")[0] in EMBEDDINGS
        return is_adapter(name) or name.startswith("head.") or (self.trains_embeddings and is_embedding)


class Weight(NamedTuple):
    """A weight's description, without its values."""

    module: str  # As a family's table names it. In every stack, that begins with "layers".
    leaf: str
    layers: tuple[int, ...]  # Those along its first axis. Empty outside the layers.
    shape: tuple[int, ...]  # Of one layer's, as are the axes.
    axes: Axes
    precise: bool  # It keeps its dtype, whatever the precision of compute.
    decays: bool


class Network:
    def __init__(
        self,
        architecture: Architecture,
        head: Head,
        compute: Compute,
        *,
        trained: bool,
        adapters: Adapters | None = None,
        quantize: str | None = None,
        freeze_router: bool = False,
    ) -> None:
        self.architecture = architecture
        self.head = head
        self.compute = compute
        self.mesh = compute.mesh
        self.adapters = adapters
        self.quantize = quantize
        model = Transformer(architecture, head, compute)
        stacks = architecture.stacks
        for path, module in list(nnx.iter_modules(model)):
            if isinstance(module, Router):
                module.is_frozen = freeze_router
            if isinstance(module, Linear):
                module.arranged = compute.platform.arranges_products
            if isinstance(module, Matrices) and path[0] in stacks:
                if quantize:
                    module.quantize(quantize)
                if adapters and _dotted("layers", *path[1:]) in adapters.modules:
                    module.add_lora(adapters.rank, adapters.scale)
        self._graph, state = nnx.split(model)
        self.described = _described(model, freeze_router)
        self.trainable: Shapes = {}
        self.frozen: Shapes = {}
        for path, variable in nnx.to_flat_state(state):
            name = _dotted(*path)
            value = variable.get_value()
            trains = trained and (adapters is None or adapters.trains(name))
            # Trained weights stay float32, as bfloat16 would swallow a small update.
            dtype = value.dtype if trains else self.compute_dtype(name, value.dtype)
            axes = (None, *variable.axes) if self.described[name].layers else variable.axes
            shapes = self.trainable if trains else self.frozen
            shapes[name] = abstract_array(self.mesh, value.shape, dtype, axes)

    @property
    def shapes(self) -> Shapes:
        return self.trainable | self.frozen

    def first_layers(self, count: int) -> "Network":
        return Network(
            self.architecture.first_layers(count),
            self.head,
            self.compute,
            trained=bool(self.trainable),
            adapters=self.adapters,
            quantize=self.quantize,
        )

    def compute_dtype(self, name: str, dtype: Any) -> Any:
        return dtype if self.described[name].precise else self.compute.dtype

    def bind(self, weights: Weights) -> Transformer:
        """The model with these weights. Layers are cast while still split, so that half the bytes are gathered."""

        def rounded(name: str, weight: jax.Array) -> jax.Array:
            if not self.described[name].layers:
                return weight
            weight = weight.astype(self.compute_dtype(name, weight.dtype))
            # JAX 0.10 mixes up a scan's gradients if some, like this one's, would be added in place and others not.
            return weight * 1 if name in self.trainable and weight.dtype != self.compute.dtype else weight

        cast_weights = {name: rounded(name, weight) for name, weight in weights.items()}
        return nnx.merge(self._graph, traverse_util.unflatten_dict(cast_weights, sep="."))

    def suited(self, shape: BatchShape) -> BatchShape:
        """The shape, with the packing rules that this model needs added to its own."""
        a = self.architecture
        spacing = RECURRENT_SPACING if a.is_recurrent else 0
        shares = shape.shares_prefixes and not a.encoder
        return dataclasses.replace(shape, shares_prefixes=shares, spacing=max(shape.spacing, spacing))

    def abstract_microbatch(self, shape: BatchShape, size: int) -> Microbatch:
        return Microbatch(*(abstract_array(self.mesh, x.shape, x.dtype, ("batch",)) for x in shape.empty(size)))

    def forward_flops(self, spans: np.ndarray, targets: int) -> float:
        """The arithmetic that one forward pass needs, for the tokens in these [sequences, 2] ranges of positions."""
        a = self.architecture
        starts, ends = np.asarray(spans, float).reshape(-1, 2).T

        def keys_seen(window: float) -> float:
            def by_first(count: np.ndarray) -> np.ndarray:
                within = np.minimum(count, window)
                return within * (within + 1) / 2 + (count - within) * within

            return (ends * (ends - starts) if a.encoder else by_first(ends) - by_first(starts)).sum()

        tokens = (ends - starts).sum()
        in_all = keys_seen(math.inf)
        within_window = keys_seen(a.window or math.inf)

        def mixer_products(number: int, layer: Architecture) -> float:
            if layer.delta:  # A token reads the state twice, and writes it once.
                return 3 * layer.delta.value_heads * layer.delta.key_dim * layer.delta.value_dim * tokens
            spec = layer.selection
            if spec:
                scored = spec.heads * spec.head_dim * in_all / spec.group
                return scored + 2 * layer.num_heads * layer.head_dim * keys_seen(spec.kept * spec.group)
            widths = layer.head_dim + (layer.latent.value_dim if layer.latent else layer.head_dim)
            return layer.num_heads * widths * (within_window if number in a.sliding_layers else in_all)

        outputs = a.hidden_size * (a.vocab_size if self.head.kind == "language" else 1)
        mixed = sum(mixer_products(number, layer) for number, layer in enumerate(a.layers))
        return 2.0 * float(tokens * self.active_parameters + targets * outputs + mixed)

    @functools.cached_property
    def active_parameters(self) -> int:
        return layer_parameters(self.architecture, active=True)


def layer_parameters(architecture: Architecture, *, active: bool = False) -> int:
    """The parameters in the matrices of all layers. With `active`, only those that one token goes through."""
    total = sum(layers * math.prod(module.shape) for layers, module in _matrices(architecture).values())
    if not active:
        return total
    specs = [layer.experts for layer in architecture.layers if layer.experts]
    idle = sum((spec.count - spec.active) * 3 * spec.size * architecture.hidden_size for spec in specs)
    return total - idle


def described_weights(architecture: Architecture, head: Head) -> dict[str, Weight]:
    """The weights of the model without adapters or quantisation. This needs no devices."""
    return _described(Transformer(architecture, head, cast(Compute, None)), freeze_router=False)


def _described(model: Transformer, freeze_router: bool) -> dict[str, Weight]:
    found = {}
    stacks = model.architecture.stacks
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        *owner, leaf = map(str, path)
        layers = stacks[owner[0]].layers if owner[0] in stacks else ()
        module = _dotted("layers" if layers else owner[0], *owner[1:])
        shape = variable.get_value().shape
        if layers:
            shape = shape[1:]
        has_no_gradient = "indexer" in owner or (freeze_router and owner[-1] == "router")
        decays = len(shape) > 1 and leaf != "bias" and not has_no_gradient
        precise = variable.precise or owner[0] == "head"
        found[_dotted(*path)] = Weight(module, leaf, layers, shape, variable.axes, precise, decays)
    return found


def linear_modules(architecture: Architecture) -> list[str]:
    """The linear modules of all kinds of layer, as a family's table names them."""
    found = (name for (_, name), (_, module) in _matrices(architecture).items() if isinstance(module, Linear))
    return list(dict.fromkeys(found))


def _matrices(architecture: Architecture) -> dict[tuple[str, str], tuple[int, Matrices]]:
    """The layers' matrices by stack and name, each with its number of layers."""
    found: dict[tuple[str, str], tuple[int, Matrices]] = {}
    for name, (kind, layers) in architecture.stacks.items():
        for path, module in nnx.iter_modules(Block(kind, 1)):
            if isinstance(module, Matrices):
                found[name, _dotted("layers", *path)] = (len(layers), module)
    return found


def _dotted(*path: Any) -> str:
    return ".".join(map(str, path))


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def without_adapters(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if not is_adapter(name)}


def new_weight(name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    """The initial value of a weight that no file holds. The last factor is 0, so adapters and heads begin at 0."""
    if name.endswith((".lora_b", ".bias")) or name.startswith("head.score."):
        return jnp.zeros(shape)
    if name == "head.norm.weight":
        return jnp.ones(shape)
    return jax.random.uniform(key, shape, minval=-1, maxval=1) / math.sqrt(shape[-1])

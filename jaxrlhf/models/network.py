"""A transformer without its weights: their names, shapes and shardings, and which of them train."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.layers import Linear
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.runtime.mesh import Axes, abstract_array

# By dotted name, such as "layers.attention.query.weight". Checkpoints store these names.
Weights = dict[str, Any]
Shapes = dict[str, jax.ShapeDtypeStruct]

EMBEDDINGS = ("embedding", "unembedding")


@dataclass(frozen=True)
class Adapters:
    """Low-rank adapters on some of the layers' linear modules, which are named as in "layers.mlp.up"."""

    rank: int
    scale: float
    modules: tuple[str, ...]
    saved_whole: tuple[str, ...] = ()  # Modules whose weights are the adapter's own, as PEFT's `modules_to_save`.
    trains_embeddings: bool = False

    def trains(self, name: str) -> bool:
        is_embedding = name.rpartition(".")[0] in EMBEDDINGS
        return is_adapter(name) or name.startswith("head.") or (self.trains_embeddings and is_embedding)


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
    ) -> None:
        self.architecture, self.head, self.compute, self.mesh = architecture, head, compute, compute.mesh
        self.adapters, self.quantize = adapters, quantize
        model = Transformer(architecture, head, compute)
        for path, module in list(nnx.iter_modules(model)):
            if isinstance(module, Linear):
                module.arranged = compute.platform.arranges_products
            if isinstance(module, Linear) and path[0] == "layers":
                if quantize:
                    module.quantize(quantize)
                if adapters and ".".join(map(str, path)) in adapters.modules:
                    module.add_lora(adapters.rank, adapters.scale)
        self._graph, state = nnx.split(model)
        self.axes: dict[str, Axes] = {}
        self.trainable: Shapes = {}
        self.frozen: Shapes = {}
        for path, variable in nnx.to_flat_state(state):
            name, value = ".".join(map(str, path)), variable.get_value()
            trains = trained and (adapters is None or adapters.trains(name))
            # Trained weights stay float32, as bfloat16 would swallow a small update.
            dtype = value.dtype if trains else self.compute_dtype(name, value.dtype)
            self.axes[name] = variable.axes
            (self.trainable if trains else self.frozen)[name] = abstract_array(
                self.mesh, value.shape, dtype, variable.axes
            )

    @property
    def shapes(self) -> Shapes:
        return self.trainable | self.frozen

    def first_layers(self, count: int) -> "Network":
        options: dict[str, Any] = {
            "trained": bool(self.trainable),
            "adapters": self.adapters,
            "quantize": self.quantize,
        }
        return Network(self.architecture.first_layers(count), self.head, self.compute, **options)

    def compute_dtype(self, name: str, dtype: Any) -> Any:
        return dtype if name.startswith("head.") or name.endswith((".codes", ".scales")) else self.compute.dtype

    def bind(self, weights: Weights) -> Transformer:
        """The model with these weights. Layers are cast while still split, so that half the bytes are gathered."""
        cast = {
            name: weight.astype(self.compute_dtype(name, weight.dtype)) if is_stacked(name) else weight
            for name, weight in weights.items()
        }
        return nnx.merge(self._graph, traverse_util.unflatten_dict(cast, sep="."))

    def abstract_microbatch(self, shape: BatchShape, size: int) -> Microbatch:
        return Microbatch(*(abstract_array(self.mesh, x.shape, x.dtype, ("batch",)) for x in shape.empty(size)))

    def forward_flops(self, spans: np.ndarray, targets: int) -> float:
        """The arithmetic that one forward pass needs, for the tokens in these [sequences, 2] ranges of positions."""
        a, (starts, ends) = self.architecture, np.asarray(spans, float).reshape(-1, 2).T

        def keys_seen(window: float) -> float:
            def by_first(count: np.ndarray) -> np.ndarray:
                within = np.minimum(count, window)
                return within * (within + 1) / 2 + (count - within) * within

            return (ends * (ends - starts) if a.encoder else by_first(ends) - by_first(starts)).sum()

        sliding = len(a.sliding_layers)
        keys = (a.num_layers - sliding) * keys_seen(math.inf) + sliding * keys_seen(a.window or math.inf)
        outputs = a.hidden_size * (a.vocab_size if self.head.kind == "language" else 1)
        products = (
            (ends - starts).sum() * self.layer_parameters + targets * outputs + 2 * a.num_heads * a.head_dim * keys
        )
        return 2.0 * float(products)

    @property
    def layer_parameters(self) -> int:
        """In the linear layers of all layers."""
        a = self.architecture
        attention = 2 * (a.num_heads + a.num_kv_heads) * a.head_dim
        return a.num_layers * a.hidden_size * (attention + (2 + a.gated_mlp) * a.mlp_size)


def is_stacked(name: str) -> bool:
    return name.startswith("layers.")


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def without_adapters(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if not is_adapter(name)}


def new_weight(name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    """The start of a weight that no file holds. The last factor is 0, so adapters and heads begin with no effect."""
    if name.endswith(".lora_b") or name.startswith("head.score."):
        return jnp.zeros(shape)
    return jax.random.uniform(key, shape, minval=-1, maxval=1) / math.sqrt(shape[-1])

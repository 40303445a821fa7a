"""A Hugging Face model in one of a run's roles: checked against its files first, and loaded into its shards later."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.hf.adapters import new_adapters, stored_adapters
from jaxrlhf.hf.families.family import Tensors
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.inventory import Inventory
from jaxrlhf.hf.names import to_ours
from jaxrlhf.hf.tensors import read_tensors
from jaxrlhf.log import logger
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import HeadKind
from jaxrlhf.models.layers import ACTIVATIONS
from jaxrlhf.models.mixers.kernels import check_kernel, choose_kernel
from jaxrlhf.models.mixers.patterns import Pattern
from jaxrlhf.models.network import Network, Weights, new_weight
from jaxrlhf.models.quantization import quantize
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import bytes_per_device

_ALIKE = 0.1  # Of a typical row's distance from the mean row.


class Pretrained:
    """`weights` is empty until `load` is called. `longest` is the most tokens that a trained model sees in a row."""

    def __init__(
        self,
        role: str,
        folder: ModelFolder,
        options: config.Model | config.Critic,
        context: Context,
        *,
        head: HeadKind = "language",
        trained: bool = False,
        longest: int = 0,
    ) -> None:
        self.role, self.folder, self.options, self.context = role, folder, options, context
        self.weights: Weights = {}
        a = folder.architecture
        if a.encoder and (head == "language" or role == "critic"):
            raise UserError(f"{folder.name} is an encoder, which can only score. The {role} must be a decoder.")
        if a.activation not in ACTIVATIONS:
            raise UserError(f"{folder.name}: the activation {a.activation!r} in its config.json is not supported.")
        for setting in ("balance_coef", "freeze_router"):
            if trained and getattr(options, setting) and not a.expert_layers:
                raise UserError(f"The {role}'s `{setting}` is for a mixture of experts, and {folder.name} has none.")
        self.inventory = Inventory(folder)
        adapters = new_adapters(folder, options.lora) if options.lora and trained else None
        if folder.adapter_files:
            adapters = stored_adapters(folder, self.inventory.from_adapter, options.lora)
        if trained and options.quantize and not adapters:
            raise UserError(f"Quantised weights cannot be trained. Give the {role} `lora=config.LoRA()` as well.")
        dtype = jnp.dtype(options.dtype or context.platform.dtype)
        remat = self._activations_are_large(dtype, longest) if options.remat is None else options.remat
        kernel = choose_kernel(options.attention, a, dtype, context.platform)
        self.network = Network(
            a,
            self.inventory.find_head(head, trained),
            Compute(context.mesh, context.platform, dtype, remat and trained, kernel),
            trained=trained,
            adapters=adapters,
            quantize=options.quantize,
            freeze_router=options.freeze_router,
        )
        self._new = {name for name in self.network.shapes if self.inventory.starts_new(self.network, name)}
        self.inventory.check(self.network, role)
        context.resident_bytes |= {self.origin(name): bytes_per_device(x) for name, x in self.network.frozen.items()}
        context.resident_bytes[role] = bytes_per_device(self.network.trainable)

    def load(self, seed: int = 0, trainable: Weights | None = None) -> None:
        """Reads the weights. A resumed run brings the trainable ones from its checkpoint."""
        network = self.network
        logger.info(f"Loading the {self.role}: {self.folder.name} ({self._summary()})")
        self._check_kernel()
        self.weights = dict(trainable or {})
        for name, shape in network.shapes.items():
            if name in self.weights:
                continue
            if name in self._new:
                key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(f"{self.role}.{name}".encode()))
                self.weights[name] = _placed(new_weight, shape.sharding, (0, 1))(name, shape.shape, key)
            elif name in network.trainable:
                self.weights |= self._read(name)
            else:
                if (origin := self.origin(name)) not in self.context.frozen_weights:
                    self.context.frozen_weights[origin] = self._read(name)
                self.weights |= self.context.frozen_weights[origin]
        self.inventory.check_tied_copy(network)
        if network.adapters and network.trainable and network.head.kind == "language":
            self._warn_if_it_cannot_stop()

    def _warn_if_it_cannot_stop(self) -> None:
        """A base model may never have seen its template's end token, and adapters cannot change that token's row."""
        tokenizer, name = self.folder.tokenizer, "embedding.weight"
        name = name if self.network.architecture.tied_embeddings else f"un{name}"
        for token in tokenizer.turn_end_ids() if name in self.network.frozen else ():
            if token < self.folder.vocab_size and _looks_untrained(self.weights[name], token):
                logger.warning(
                    f"{self.folder.name} seems never to have been trained on "
                    f"{tokenizer.hf.convert_ids_to_tokens(token)}, which ends its turns, so LoRA alone cannot teach "
                    "it to stop. Set lora.train_embeddings=True, or start from the model's chat version."
                )

    def read_layer(self, name: str, layer: int | None) -> np.ndarray:
        """What `load` would put in `weights[name][layer]`, without the other layers."""
        if layer is None:
            return np.asarray(self._read(name)[name])
        return np.asarray(self._read(name, slice(layer, layer + 1))[name])[0]

    def origin(self, name: str) -> Any:
        """Frozen weights of equal origin are the same array, in whatever roles."""
        shape = self.network.frozen[name]
        return name, tuple(self.inventory.of(self.network, name)), shape.shape, shape.dtype

    def _summary(self) -> str:
        network = self.network
        notes: list[object] = [str(network.compute.dtype), f"{network.compute.kernel} attention", network.quantize]
        notes += [network.adapters and f"LoRA rank {network.adapters.rank}", network.compute.remat and "remat"]
        notes += ["new head" if "head.score.weight" in self._new else None]
        return ", ".join(str(note) for note in notes if note)

    def _activations_are_large(self, dtype: Any, longest: int) -> bool:
        a, context = self.folder.architecture, self.context
        gathered = context.mesh.shape["expert"] if a.expert_layers else 1
        outputs = sum(5 * a.hidden_size + 2 * gathered * layer.active_mlp_size for layer in a.layers)  # Of products.
        total = max(context.microbatch_tokens, longest) * outputs * dtype.itemsize / context.mesh.shape["tensor"]
        return total > 0.15 * context.device_bytes

    def _check_kernel(self) -> None:
        a, compute = self.network.architecture, self.network.compute
        for number, layer in enumerate(a.layers):
            if compute.kernel != "plain" and not layer.delta:
                sizes = (layer.num_heads // layer.num_kv_heads, layer.head_dim, compute.dtype)
                pattern = Pattern.of(layer, number in a.sliding_layers)
                check_kernel(compute.kernel, pattern, *sizes, compute.mesh.local_devices[0])

    def _read(self, name: str, chosen: slice = slice(None)) -> Weights:
        """One weight, or a quantised one's codes and scales together."""
        network, (module, _, leaf) = self.network, name.rpartition(".")
        stored = self.inventory.stored(network, name)
        names = [f"{module}.codes", f"{module}.scales"] if leaf in ("codes", "scales") else [name]
        wanted, layers = [network.shapes[each] for each in names], stored.weight.layers[chosen]
        kind, is_stack = network.quantize if len(names) > 1 else None, bool(stored.weight.layers)
        shardings = tuple(each.sharding for each in wanted)
        assemble = _placed(_assemble, shardings, (1, 2, 3, 4, 5))

        def read(layers: Sequence[int | None]) -> tuple[jax.Array, ...]:
            tensors = [self.inventory.tensors[tensor] for layer in layers for tensor in stored.names(layer)]
            parts = read_tensors(tensors, network.mesh, stored.axes)
            return assemble(parts, stored.form.unnamed(), stored.weight.shape, is_stack, wanted[0].dtype, kind)

        if not layers or not (kind or stored.weight.module.startswith("layers.experts.")):
            return dict(zip(names, read(layers or [None]), strict=True))
        by_layer = zip(*(read([layer]) for layer in layers), strict=True)  # All at once would not fit.
        return {
            each: _placed(jnp.concatenate, sharding, ())(list(parts))
            for each, sharding, parts in zip(names, shardings, by_layer, strict=True)
        }


@functools.cache
def _placed(fn: Any, sharding: Any, static: tuple[int, ...]) -> Any:
    return jax.jit(fn, out_shardings=sharding, static_argnums=static)


@functools.partial(jax.jit, static_argnums=1)
def _looks_untrained(output_weight: jax.Array, token: int) -> jax.Array:
    """Rows that were never a target all got the same gradient, and so are alike; a new row is the mean of the rest."""
    rows = output_weight.astype(jnp.float32)
    distances = jnp.linalg.norm(rows - rows[token], axis=1).at[token].set(jnp.inf)
    nearest = jnp.minimum(distances.min(), jnp.linalg.norm(rows.mean(0) - rows[token]))
    return nearest < _ALIKE * jnp.linalg.norm(rows - rows.mean(0), axis=1).mean()


def _assemble(
    parts: list[jax.Array], form: Tensors, shape: tuple[int, ...], is_stack: bool, dtype: Any, kind: str | None
) -> tuple[Any, ...]:
    """From some layers' tensors to their stack, or to its codes and scales."""
    each, expanded = math.prod(form.counts(shape)), (*shape[:-1], -1)  # Codes have fewer columns.
    layers = [to_ours(form, expanded, parts[start : start + each]) for start in range(0, len(parts), each)]
    whole = jnp.stack(layers) if is_stack else layers[0]
    if not is_stack and (new_rows := shape[0] - len(whole)):
        mean = whole.mean(0, dtype=jnp.float32).astype(whole.dtype)  # It leaves the others' probabilities almost alone.
        whole = jnp.concatenate([whole, jnp.broadcast_to(mean, (new_rows, *mean.shape))])
    return quantize(whole, kind) if kind else (whole.astype(dtype),)

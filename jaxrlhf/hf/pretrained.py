"""A Hugging Face model in one of a run's roles: checked against its files first, and loaded into its shards later."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.hf import names
from jaxrlhf.hf.adapters import new_adapters, stored_adapters
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.inventory import Inventory
from jaxrlhf.hf.tensors import read_tensors
from jaxrlhf.log import logger
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import HeadKind
from jaxrlhf.models.kernels import check_kernel, choose_kernel
from jaxrlhf.models.layers import ACTIVATIONS
from jaxrlhf.models.network import Network, Weights, is_stacked, new_weight
from jaxrlhf.models.patterns import Pattern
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
        if a.encoder and (trained or head == "language"):
            raise UserError(f"{folder.name} is an encoder, which can only score. The {role} must be a decoder.")
        if a.activation not in ACTIVATIONS:
            raise UserError(f"{folder.name}: the activation {a.activation!r} in its config.json is not supported.")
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
                    f"{tokenizer.hf.convert_ids_to_tokens(token)}, which ends its replies, so LoRA alone cannot teach "
                    "it to stop. Set lora.train_embeddings=True, or start from the model's chat version."
                )

    def read_layer(self, name: str, layer: int | None) -> jax.Array:
        """What `load` would put in `weights[name][layer]`, without the other layers."""
        return self._read(name)[name] if layer is None else self._read(name, slice(layer, layer + 1))[name][0]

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
        per_token = (5 * a.hidden_size + 2 * a.mlp_size) * dtype.itemsize  # The linear layers' outputs.
        total = max(context.microbatch_tokens, longest) * a.num_layers * per_token / context.mesh.shape["tensor"]
        return total > 0.15 * context.device_bytes

    def _check_kernel(self) -> None:
        a, compute = self.network.architecture, self.network.compute
        for sliding in (
            {layer in a.sliding_layers for layer in range(a.num_layers)} if compute.kernel != "plain" else ()
        ):
            sizes = (a.num_heads // a.num_kv_heads, a.head_dim, compute.dtype)
            check_kernel(compute.kernel, Pattern.of(a, sliding), *sizes, compute.mesh.local_devices[0])

    def _read(self, name: str, layers: slice = slice(None)) -> Weights:
        """One weight, or a quantised one's codes and scales together."""
        network, shapes = self.network, self.network.shapes
        transposed = names.is_transposed(self.folder.family, name)
        axes = network.axes[name][is_stacked(name) :]
        parts = read_tensors(
            self.inventory.of(self.network, name)[layers], network.mesh, axes[::-1] if transposed else axes
        )
        module, _, leaf = name.rpartition(".")
        if leaf not in ("codes", "scales"):
            wanted = shapes[name]
            shape = (len(parts), *wanted.shape[1:]) if is_stacked(name) else wanted.shape
            return {name: _placed(_assemble, wanted.sharding, (1, 2, 3))(parts, transposed, shape, wanted.dtype)}
        quantized = [_quantize(part, transposed, network.quantize) for part in parts]
        return {
            name: _placed(jnp.stack, shapes[name].sharding, ())(list(pieces))
            for name, pieces in zip((f"{module}.codes", f"{module}.scales"), zip(*quantized, strict=True), strict=True)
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


def _assemble(parts: list[jax.Array], transposed: bool, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    parts = [part.T if transposed else part for part in parts]
    weight = jnp.stack(parts) if parts[0].ndim < len(shape) else parts[0]
    if new_rows := shape[0] - weight.shape[0]:  # The mean row leaves the other tokens' probabilities almost alone.
        mean = weight.mean(0, dtype=jnp.float32).astype(weight.dtype)
        weight = jnp.concatenate([weight, jnp.tile(mean, (new_rows, 1))])
    return weight.astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(weight: jax.Array, transposed: bool, kind: str) -> tuple[jax.Array, jax.Array]:
    return quantize(weight.T if transposed else weight, kind)

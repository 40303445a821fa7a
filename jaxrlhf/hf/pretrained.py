"""A Hugging Face model in one of a run's roles: checked against its files first, and loaded into its shards later."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.hf.adapters import new_adapters, stored_adapters
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.inventory import Inventory
from jaxrlhf.hf.reading import read_weights
from jaxrlhf.kernels.attention.choice import choose_attention
from jaxrlhf.kernels.grouped.choice import choose_grouped
from jaxrlhf.log import logger
from jaxrlhf.models.compute import Compute, attention_uses, expert_shapes
from jaxrlhf.models.heads import HeadKind
from jaxrlhf.models.layers import ACTIVATIONS
from jaxrlhf.models.network import Network, Weights, new_weight
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.runtime.programs import shardings_of

_ALIKE = 0.1  # Two rows are alike within this share of a typical row's distance from the mean row.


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
        self.role = role
        self.folder = folder
        self.options = options
        self.context = context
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
        attention = choose_attention(options.attention, attention_uses(a), dtype, context)
        experts = choose_grouped(options.experts, expert_shapes(a, context.mesh), dtype, context)
        self.network = Network(
            a,
            self.inventory.find_head(head, trained),
            Compute(context.mesh, context.platform, dtype, trained and remat, attention, experts),
            trained=trained,
            adapters=adapters,
            quantize=options.quantize,
            freeze_router=options.freeze_router,
        )
        self._new = {name for name in self.network.shapes if self.inventory.starts_new(self.network, name)}
        self.inventory.check(self.network, role)
        context.resident_bytes |= {self.origin(name): bytes_per_device(x) for name, x in self.network.frozen.items()}
        context.resident_bytes[role] = bytes_per_device(self.network.trainable)

    @allocating_for("state")
    def load(self, seed: int = 0, trainable: Weights | None = None) -> None:
        """Reads the weights. A resumed run brings the trainable ones from its checkpoint."""
        network = self.network
        logger.info(f"Loading the {self.role}: {self.folder.name} ({self._summary()})")
        self.weights = dict(trainable or {})
        new = [name for name in network.shapes if name in self._new and name not in self.weights]
        self.weights |= self._new_weights(new, seed)
        held = self.context.frozen_weights
        origins = {name: self.origin(name) for name in network.frozen if name not in self.weights}
        unread = [name for name in network.shapes if name not in self.weights and origins.get(name) not in held]
        found = read_weights(self.inventory, network, unread)
        held |= {origin: found[name] for name, origin in origins.items() if name in found}
        self.weights |= found | {name: held[origin] for name, origin in origins.items()}
        self.inventory.check_tied_copy(network)

    def cannot_learn(self, token: int) -> bool:
        """A base model may never have seen its template's end token, and adapters cannot change that token's row."""
        name = "embedding.weight" if self.network.architecture.tied_embeddings else "unembedding.weight"
        if self.network.head.kind != "language" or name not in self.network.frozen or token >= self.folder.vocab_size:
            return False
        return bool(_looks_untrained(self.weights[name], token))

    def refuse_untrained_stop(self, token: int) -> None:
        """Raises an error about the untrained stop token, unless the config sets `train_embeddings=False`."""
        lora = self.options.lora
        if lora and lora.train_embeddings is False:
            return
        kept = "" if lora else " Give `lora` the adapter's own rank, alpha and targets with it."
        raise UserError(
            f"{self.folder.name} seems never to have been trained on "
            f"{self.folder.tokenizer.hf.convert_ids_to_tokens(token)}, which ends its turns, so LoRA alone cannot "
            f"teach it to stop. Start from the model's chat version, or set {self.role}.lora.train_embeddings=True."
            f"{kept} If the model does know that token, set it to False."
        )

    def read_layer(self, name: str, layer: int | None) -> np.ndarray:
        """What `load` would put in `weights[name][layer]`, without the other layers."""
        layers = slice(None) if layer is None else slice(layer, layer + 1)
        found = np.asarray(read_weights(self.inventory, self.network, [name], layers)[name])
        return found if layer is None else found[0]

    def origin(self, name: str) -> Any:
        """Frozen weights of equal origin are the same array, in whatever roles."""
        shape = self.network.frozen[name]
        return name, tuple(self.inventory.of(self.network, name)), shape.shape, shape.dtype

    def _summary(self) -> str:
        network = self.network
        notes = [str(network.compute.dtype), f"{network.compute.attention} attention"]
        if network.architecture.expert_layers:
            notes.append(f"{network.compute.experts} experts")
        if network.quantize:
            notes.append(network.quantize)
        if network.adapters:
            notes.append(f"LoRA rank {network.adapters.rank}")
        if network.compute.remat:
            notes.append("remat")
        if network.compute.remat == "offload":
            notes.append("activations on the host")
        if network.trainable and self.options.optimizer.offload:
            notes.append("optimiser on the host")
        if "head.score.weight" in self._new:
            notes.append("new head")
        return ", ".join(notes)

    def _activations_are_large(self, dtype: Any, longest: int) -> bool:
        a = self.folder.architecture
        context = self.context
        gathered = context.mesh.shape["expert"] if a.expert_layers else 1
        usual = 3 * a.hidden_size + 2 * a.residual_size
        # The features that a token's matrix products give, in all layers.
        outputs = sum(usual + 2 * gathered * layer.active_mlp_size for layer in a.layers)
        total = max(context.microbatch_tokens, longest) * outputs * dtype.itemsize
        return total / (context.mesh.shape["sequence"] * context.mesh.shape["tensor"]) > 0.15 * context.device_bytes

    def _new_weights(self, names: list[str], seed: int) -> Weights:
        """The initial values of weights that no file holds."""
        shapes = {name: self.network.shapes[name] for name in names}

        def start() -> Weights:
            salts = {name: zlib.crc32(f"{self.role}.{name}".encode()) for name in names}
            keys = {name: jax.random.fold_in(jax.random.key(seed), salt) for name, salt in salts.items()}
            return {name: new_weight(name, shape.shape, keys[name]) for name, shape in shapes.items()}

        return jax.jit(start, out_shardings=shardings_of(shapes))() if names else {}


@jax.jit
def _looks_untrained(output_weight: jax.Array, token: int) -> jax.Array:
    """Rows that were never a target all got the same gradient, and so are alike; a new row is the mean of the rest."""
    rows = output_weight.astype(jnp.float32)
    distances = jnp.linalg.norm(rows - rows[token], axis=1).at[token].set(jnp.inf)
    nearest = jnp.minimum(distances.min(), jnp.linalg.norm(rows.mean(0) - rows[token]))
    return nearest < _ALIKE * jnp.linalg.norm(rows - rows.mean(0), axis=1).mean()

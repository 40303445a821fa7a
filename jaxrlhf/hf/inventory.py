"""The tensors in a model's files, and whether they are the ones that a network needs."""

import hashlib

import jax.numpy as jnp

from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.names import Stored
from jaxrlhf.hf.tensors import StoredTensor, list_tensors, read_tensors
from jaxrlhf.models.heads import Head, HeadKind
from jaxrlhf.models.network import EMBEDDINGS, Network, is_adapter

_MASKED_WORD_HEADS = ("cls.", "lm_head.", "lm_predictions.", "mask_predictions.", "vocab_", "decoder.")
_ENCODER_HEADS = (*_MASKED_WORD_HEADS, "head.", "classifier.", "pre_classifier.", "pooler.")


class Inventory:
    """Made from the files' headers. `tensors` are by standard name, an adapter's included."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.tensors = list_tensors(folder.files, folder.family)
        self.from_adapter = list_tensors(folder.adapter_files, folder.family) if folder.adapter_files else {}
        if folder.is_untied_by_adapter:  # Whichever of the two the adapter does not replace stays the base's.
            embedding, head = (
                f"{folder.family.modules[name]}.weight".format(base=folder.family.base) for name in EMBEDDINGS
            )
            self.tensors.setdefault(head, self.tensors[embedding])
        self.tensors |= self.from_adapter
        # What we have no use for and an export keeps, such as a vision tower.
        self.carried = [self.tensors.pop(name) for name in list(self.tensors) if self._is_carried(name)]

    def fingerprint(self) -> str:
        """Tells this model from another, by its config and by samples spread over its weight files."""
        digest = hashlib.sha256(repr(sorted(self.folder.settings.items())).encode())
        for file in sorted({tensor.file for tensor in self.tensors.values()}):
            size = file.stat().length
            with file.open("rb") as stream:
                for part in range(32):
                    stream.seek(size * part // 32)
                    digest.update(stream.read(1 << 15))
        return digest.hexdigest()[:16]

    def language_tensors(self, network: Network) -> set[str]:
        """The names of the language model's tensors as an export has them, with the output head even if it is tied."""
        stored = {name for name in self.tensors if not self._may_skip(name, "language") and ".lora_" not in name}
        for name, weight in network.described.items():
            held = self.stored(network, name)
            exported = Stored.of(self.folder.family, weight)
            if held != exported:
                stored = (stored - set(held.all_names)) | set(exported.all_names)
        return stored | {f"{self.folder.family.modules['unembedding']}.weight"}

    def is_just_the_model(self, network: Network) -> bool:
        """Whether another program could load the base weights as they are stored."""
        stored = {name for name, tensor in self.tensors.items() if ".lora_" not in name}
        is_wrapped = any(tensor.name.startswith("pretrained_model.") for tensor in self.tensors.values())
        is_changed = self.folder.architecture != self.folder.stored or bool(stored & self.from_adapter.keys())
        is_quantized = "quantization_config" in self.folder.settings
        return stored <= self.language_tensors(network) and not (is_changed or is_wrapped or is_quantized)

    def find_head(self, kind: HeadKind, trained: bool) -> Head:
        score = self.folder.family.modules["head.score"]
        stored = self.tensors.get(f"{score}.weight")
        if kind != "linear" or trained:
            return Head.to_train(kind, self.folder.architecture)
        if stored is None:
            raise UserError(
                f"{self.folder.name} has no trained head ({score}.weight), so its scores would be random. "
                "Use a ...ForSequenceClassification model, or train one with config.RewardTraining."
            )
        return Head(kind, stored.shape[0], bias=f"{score}.bias" in self.tensors)

    def starts_new(self, network: Network, name: str) -> bool:
        if is_adapter(name):
            return self.folder.adapter_files is None
        if not name.startswith("head.") or name not in network.trainable:
            return False
        if network.head.kind == "mlp":
            return True
        stored = self.tensors.get(self.stored(network, name).all_names[0])
        return stored is None or stored.shape != network.described[name].shape

    def stored(self, network: Network, name: str) -> Stored:
        return Stored.of(self.folder.family, network.described[name], self.tensors)

    def of(self, network: Network, name: str) -> list[StoredTensor]:
        return [self.tensors[tensor] for tensor in self.stored(network, name).all_names]

    def check(self, network: Network, role: str) -> None:
        folder = self.folder
        new = {name for name in network.shapes if self.starts_new(network, name)}
        # What the files should hold: the stored sizes, and nothing quantised.
        adapters = network.adapters if folder.adapter_files else None
        plain = Network(folder.stored, network.head, network.compute, trained=False, adapters=adapters)
        wanted: dict[str, tuple[int, ...]] = {}
        for name in plain.shapes:
            if name not in new:
                held = self.stored(plain, name)
                wanted |= dict.fromkeys(held.all_names, held.shape)
        missing = [tensor for tensor in wanted if tensor not in self.tensors]
        unused = [
            self.tensors[name].name
            for name in self.tensors
            if name not in wanted and not self._may_skip(name, network.head.kind)
        ]
        problems: list[str] = []
        if missing:
            problems.append(f"lacks {_some(missing)}")
        if unused:
            problems.append(f"has {_some(unused)}, which its config does not use")
        if problems:
            raise UserError(f"{folder.name} cannot be the {role}: it {', and '.join(problems)}.")
        for tensor, shape in wanted.items():
            stored = self.tensors[tensor]
            if stored.shape != shape:
                raise UserError(f"{folder.name}: {stored.name} has shape {stored.shape}, but its config gives {shape}.")

    def check_tied_copy(self, network: Network) -> None:
        """Some files hold a tied embedding twice. If the two differ, the config is wrong about the model."""
        modules = self.folder.family.modules
        if network.head.kind != "language" or not network.architecture.tied_embeddings:
            return
        head = f"{modules['unembedding']}.weight"
        [embedding] = self.of(network, "embedding.weight")
        is_replaced = embedding in self.from_adapter.values()
        copy = (self.from_adapter if is_replaced else self.tensors).get(head)
        if copy is None:
            return
        both = read_tensors([(tensor, ("vocab", "hidden")) for tensor in (copy, embedding)], network.mesh)
        if not jnp.array_equal(both[0], both[1]):
            raise UserError(
                f"{self.folder.name} has an output head that differs from its embedding, but its config.json sets "
                "tie_word_embeddings. Set that to false."
            )

    def _is_carried(self, tensor: str) -> bool:
        family = self.folder.family
        if family.is_wrapped and not tensor.startswith((f"{family.base}.", "lm_head.", "score.")):
            return tensor not in self.from_adapter
        return bool(family.carries and family.carries(tensor, self.folder.stored))

    def _may_skip(self, tensor: str, head: str) -> bool:
        """Heads that serve another purpose than this role's, and the copy of a tied embedding."""
        modules = self.folder.family.modules
        a = self.folder.architecture
        if head == "language":
            is_value_head = self.tensors[tensor].is_value_head
            return is_value_head or (a.tied_embeddings and tensor == f"{modules['unembedding']}.weight")
        if a.encoder:
            is_unused_table = ".position_embeddings." in tensor and not a.learned_positions
            return tensor.startswith(_ENCODER_HEADS) or ".pooler." in tensor or is_unused_table
        return tensor.startswith((f"{modules['unembedding']}.", "score."))


def _some(tensors: list[str]) -> str:
    listed = ", ".join(tensors[:3])
    return f"{listed} and {len(tensors) - 3} more tensors" if len(tensors) > 3 else listed

"""The tensors in a model's files, and whether they are the ones that a network needs."""

import hashlib

import jax.numpy as jnp

from jaxrlhf.errors import UserError
from jaxrlhf.hf import names
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.tensors import StoredTensor, list_tensors, read_tensors
from jaxrlhf.models.heads import Head, HeadKind
from jaxrlhf.models.network import EMBEDDINGS, Network, is_adapter


class Inventory:
    """Made from the files' headers. `tensors` are by standard name, an adapter's included."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder, self.tensors = folder, list_tensors(folder.files, folder.family)
        self.from_adapter = list_tensors(folder.adapter_files, folder.family) if folder.adapter_files else {}
        if folder.is_untied_by_adapter:  # Whichever of the two the adapter does not replace stays the base's.
            embedding, head = (
                f"{folder.family.modules[name]}.weight".format(base=folder.family.base) for name in EMBEDDINGS
            )
            self.tensors.setdefault(head, self.tensors[embedding])
        self.tensors |= self.from_adapter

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

    def language_tensors(self) -> set[str]:
        """The tensors of the whole language model, by its files' own account, with the output head even if tied."""
        stored = {name for name in self.tensors if not self._may_skip(name, "language") and ".lora_" not in name}
        return stored | {f"{self.folder.family.modules['unembedding']}.weight"}

    def is_just_the_model(self) -> bool:
        """Whether another program could load the base weights as they are stored."""
        stored = {name for name, tensor in self.tensors.items() if ".lora_" not in name}
        is_wrapped = any(tensor.name.startswith("pretrained_model.") for tensor in self.tensors.values())
        is_changed = self.folder.architecture != self.folder.stored or bool(stored & self.from_adapter.keys())
        return stored <= self.language_tensors() and not (is_changed or is_wrapped)

    def find_head(self, kind: HeadKind, trained: bool) -> Head:
        score = self.folder.family.modules["head.score"]
        stored = self.tensors.get(f"{score}.weight")
        if kind != "linear" or trained:
            return Head(kind)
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
        stored = self.tensors.get("score.weight")
        return network.head.kind == "mlp" or stored is None or stored.shape[0] != 1

    def of(self, network: Network, name: str) -> list[StoredTensor]:
        return [self.tensors[tensor] for tensor in names.tensor_names(self.folder.family, network, name)]

    def check(self, network: Network, role: str) -> None:
        folder, new = self.folder, {name for name in network.shapes if self.starts_new(network, name)}
        # What the files should hold: the stored sizes, and nothing quantised.
        plain = Network(folder.stored, network.head, network.compute, trained=False, adapters=network.adapters)
        wanted: dict[str, tuple[int, ...]] = {}
        for name in plain.shapes:
            wanted |= {} if name in new else names.tensor_shapes(folder.family, plain, name)
        missing = [tensor for tensor in wanted if tensor not in self.tensors]
        unused = [
            self.tensors[name].name
            for name in self.tensors
            if name not in wanted and not self._may_skip(name, network.head.kind)
        ]
        problems = [f"lacks {_some(missing)}"] * bool(missing)
        problems += [f"has {_some(unused)}, which its config has no use for"] * bool(unused)
        if problems:
            raise UserError(f"{folder.name} cannot be the {role}: it {', and '.join(problems)}.")
        for tensor, shape in wanted.items():
            if (stored := self.tensors[tensor]).shape != shape:
                raise UserError(f"{folder.name}: {stored.name} has shape {stored.shape}, but its config gives {shape}.")

    def check_tied_copy(self, network: Network) -> None:
        """Some files hold a tied embedding twice. If the two differ, the config is wrong about the model."""
        modules = self.folder.family.modules
        if network.head.kind != "language" or not network.architecture.tied_embeddings:
            return
        head = f"{modules['unembedding']}.weight"
        is_replaced = self.of(network, "embedding.weight")[0] in self.from_adapter.values()
        if copy := (self.from_adapter if is_replaced else self.tensors).get(head):
            both = read_tensors([copy, *self.of(network, "embedding.weight")], network.mesh, ("vocab", "hidden"))
            if not jnp.array_equal(both[0], both[1]):
                raise UserError(
                    f"{self.folder.name} has an output head unlike its embedding, but its config.json sets "
                    "tie_word_embeddings. Set that to false."
                )

    def _may_skip(self, tensor: str, head: str) -> bool:
        """Heads that serve another purpose than this role's, and the copy of a tied embedding."""
        modules, a = self.folder.family.modules, self.folder.architecture
        if head == "language":
            is_value_head = self.tensors[tensor].is_value_head
            return is_value_head or (a.tied_embeddings and tensor == f"{modules['unembedding']}.weight")
        if a.encoder:
            return (
                tensor.startswith(("cls.", "lm_head.", "vocab_", "classifier.", "pre_classifier."))
                or ".pooler." in tensor
            )
        return tensor.startswith((f"{modules['unembedding']}.", "score."))


def _some(tensors: list[str]) -> str:
    return ", ".join(tensors[:3]) + (f" and {len(tensors) - 3} more tensors" if len(tensors) > 3 else "")

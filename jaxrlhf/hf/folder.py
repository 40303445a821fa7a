"""A model as its small files describe it: family, architecture, tokenizer and stop tokens. No weights, no JAX."""

import dataclasses
import re
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.errors import UserError
from jaxrlhf.hf.families import family_of
from jaxrlhf.hf.families.family import Family
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.settings import Settings
from jaxrlhf.log import logger
from jaxrlhf.models.architecture import Architecture

# Reserved tokens. From one version of a model to the next, they may be renamed or put to use.
_SPARE = re.compile(r"^[<\[].*(reserved|unused)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    name: str
    files: ModelFiles
    adapter_files: ModelFiles | None  # A PEFT adapter over `files`.
    settings: dict[str, Any]  # config.json as it is written.
    generation: dict[str, Any]  # generation_config.json.
    family: Family
    stored: Architecture  # As the files have it.
    architecture: Architecture  # As it runs, perhaps with more embedding rows or fewer layers.
    tokenizer: Tokenizer
    is_untied_by_adapter: bool = False  # PEFT replaces an embedding or an output head alone, even on a tied base.

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def changed_settings(self) -> dict[str, Any]:
        """The settings in which an export's config.json must differ from the base's."""
        return {"tie_word_embeddings": False} if self.is_untied_by_adapter else {}

    def setting(self, name: str) -> Any:
        """A setting of config.json, or else of a wrapper's text model. None if neither has it."""
        return self.settings.get(name, (self.settings.get("text_config") or {}).get(name))

    def stop_ids(self) -> list[int]:
        """Every id that ends a completion, by the generation config, the config, the tokenizer or the template."""
        declared = self.generation.get("eos_token_id", self.setting("eos_token_id"))
        ids = list(declared) if isinstance(declared, list) else [declared]
        ids.append(self.tokenizer.hf.eos_token_id)
        ids += self.tokenizer.turn_end_ids()
        ids += self.tokenizer.hf.convert_tokens_to_ids(self.tokenizer.hf.init_kwargs.get("stop_tokens", []))
        return list(dict.fromkeys(token for token in ids if token is not None and 0 <= token < self.vocab_size))

    def first_layers(self, count: int | None) -> "ModelFolder":
        if count is None:
            return self
        if count > self.stored.num_layers:
            raise UserError(f"critic.num_layers is {count}, but {self.name} has {self.stored.num_layers}.")
        layers_share = self.stored.layer_embeddings or any(layer.reuses_keys for layer in self.stored.layers)
        if count < self.stored.num_layers and layers_share:
            raise UserError(f"critic.num_layers cannot cut {self.name}, whose layers share embeddings or keys.")
        if self.family.ends_without_window and count - 1 in self.stored.sliding_layers:
            counts = [n + 1 for n in range(self.stored.num_layers) if n not in self.stored.sliding_layers]
            raise UserError(
                f"{self.name} must end in a layer with full attention. Set critic.num_layers to one of {counts}."
            )
        return dataclasses.replace(self, architecture=self.architecture.first_layers(count))

    def require_positions(self, tokens: int, setting: str) -> None:
        if tokens > self.architecture.max_positions:
            limit = self.architecture.max_positions
            raise UserError(f"{setting} is {tokens}, but {self.name} has only {limit} positions.")

    def require_vocabulary_of(self, other: "ModelFolder", role: str) -> None:
        """For models that read the other's token ids. Extra tokens here, such as a pad token, do no harm."""
        ours = self.tokenizer.hf.get_vocab()
        spare = {index for token, index in ours.items() if _SPARE.search(token)}
        for token, index in other.tokenizer.hf.get_vocab().items():
            agrees = ours.get(token) == index or index in spare or _SPARE.search(token)
            if index < other.vocab_size and (not agrees or index >= self.vocab_size):
                found = f"id {ours[token]}, with {self.vocab_size} embedding rows" if token in ours else "no such token"
                raise UserError(
                    f"The {role} reads the token ids of {other.name}, so it needs the same vocabulary. "
                    f"{token!r} has id {index} there, but {self.name} has {found}."
                )


def open_model(model: config.Model | config.Critic) -> ModelFolder:
    assert model.path is not None, "A critic without a path takes the actor's first."
    files = ModelFiles(model.path, model.revision, with_code=model.trust_remote_code)
    adapter_files: ModelFiles | None = None
    adapter = files.read_json("adapter_config.json")
    if adapter:
        adapter_files = files
        files = _open_base(model, adapter)
    elif model.base:
        raise UserError(f"`base` is for adapters, and {model.path} has no adapter_config.json.")

    def nearest(file: str) -> ModelFiles:
        return adapter_files if adapter_files and (adapter_files.local / file).is_file() else files

    settings = files.read_json("config.json")
    if settings is None:
        raise UserError(f"{files.name} has no config.json, so it is not a Hugging Face model folder.")
    family, stored = read_architecture(settings, model.path)
    unties = stored.tied_embeddings and _replaces_an_embedding(adapter or {}, family)
    if unties:
        stored = dataclasses.replace(stored, tied_embeddings=False)
    source = nearest("tokenizer_config.json")
    if model.tokenizer:
        source = ModelFiles(model.tokenizer, with_code=model.trust_remote_code)
    tokenizer = Tokenizer.load(
        str(source.local),
        trust_remote_code=model.trust_remote_code,
        chat_template=model.chat_template,
        name=model.tokenizer or model.path,
    )
    architecture = stored
    if model.resize_embeddings:
        rows = max(stored.vocab_size, max(tokenizer.hf.get_vocab().values()) + 1)
        if rows > stored.vocab_size and stored.layer_embeddings:
            raise UserError(f"resize_embeddings cannot add tokens to the per-layer embeddings of {model.path}.")
        architecture = dataclasses.replace(stored, vocab_size=rows)
    generation = nearest("generation_config.json").read_json("generation_config.json") or {}
    folder = ModelFolder(
        model.path, files, adapter_files, settings, generation, family, stored, architecture, tokenizer, unties
    )
    return folder.first_layers(model.num_layers) if isinstance(model, config.Critic) else folder


def _open_base(model: config.Model | config.Critic, adapter: dict[str, Any]) -> ModelFiles:
    if model.base:
        return ModelFiles(model.base, with_code=model.trust_remote_code)
    advice = "Name the unquantised model that it belongs to with `base`."
    named = adapter.get("base_model_name_or_path")
    if not named:
        raise UserError(f"{model.path}: adapter_config.json does not name its base_model_name_or_path. {advice}")
    try:
        base = ModelFiles(named, adapter.get("revision"), with_code=model.trust_remote_code)
    except UserError as error:
        raise UserError(f"{model.path} is an adapter whose base cannot be loaded. {error} {advice}") from error
    if (base.read_json("config.json") or {}).get("quantization_config"):
        raise UserError(f"{model.path} is an adapter on {named}, which is stored quantised. {advice}")
    return base


def _replaces_an_embedding(adapter: dict[str, Any], family: Family) -> bool:
    if adapter.get("ensure_weight_tying"):
        return False
    modules = [f".{family.modules.get(name)}" for name in ("embedding", "unembedding")]
    saved = adapter.get("modules_to_save") or []
    return any(module.endswith(f".{name.rpartition('.')[2]}") for module in modules for name in saved)


def read_architecture(settings: dict[str, Any], name: str) -> tuple[Family, Architecture]:
    try:
        family, text = family_of(settings)
        complete = Settings(text, family.config_type or text["model_type"], family.declares)
        architecture = family.read(complete)
        complete.refuse_unread()
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    undeclared = complete.undeclared()
    if undeclared:
        logger.warning(f"{name}: as in Transformers, these settings have no effect: {', '.join(undeclared)}.")
    return family, architecture

"""Writes all of a Hugging Face folder but its weights."""

import copy
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from jaxrlhf import config
from jaxrlhf.hf.classifier import harmless_pad_id
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.hf.model_code import without_other_code
from jaxrlhf.hf.rope import portable_rope

_OTHER_SAMPLING = ("repetition_penalty", "min_p", "typical_p", "no_repeat_ngram_size")
_SETTINGS_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")
_CLASSIFIER_SETTINGS = (
    "value_head_prefix",
    "normalize_reward",
    "id2label",
    "label2id",
    "num_labels",
    "_num_labels",
    "problem_type",
    "reward_token_id",
)


def description_files(
    folder: ModelFolder, is_classifier: bool, stop_ids: Sequence[int] = (), sampling: config.Rollout | None = None
) -> dict[str, bytes]:
    """All but the weights, by name: the config, the generation config and the tokenizer."""
    a = folder.architecture
    family = folder.family
    left_out = (*_CLASSIFIER_SETTINGS, "auto_map", "_name_or_path", "quantization_config")
    settings = {name: value for name, value in folder.settings.items() if name not in left_out}
    text = portable_rope(settings.get("text_config", {}) if family.is_wrapped else settings, family.older_rope)
    text = text | {family.vocab_setting: a.vocab_size, family.layers_setting: a.num_layers}
    text |= {name: text[name][: a.num_layers] for name in _SETTINGS_BY_LAYER if text.get(name)}
    overrides = text.get("per_layer_config")
    if overrides:
        text["per_layer_config"] = {layer: own for layer, own in overrides.items() if int(layer) < a.num_layers}
    settings = (settings | {"text_config": text}) if family.is_wrapped else text
    settings = changed(settings, folder.changed_settings)
    tokenizer = copy.deepcopy(folder.tokenizer)
    generation = None
    if is_classifier:
        if not a.encoder:  # An encoder reads its first token.
            pad_id = harmless_pad_id(folder)
            tokenizer.hf.pad_token = tokenizer.hf.convert_ids_to_tokens(pad_id)
            settings = changed(settings, {"pad_token_id": pad_id})
        tokenizer.hf.padding_side = "right"  # Left padding would shift learned positions.
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    else:
        stop_ids = list(stop_ids or folder.stop_ids())
        if (tokenizer.hf.pad_token_id or 0) >= a.vocab_size:  # A padded batch would index past the embedding.
            tokenizer.hf.pad_token = tokenizer.hf.eos_token
        if (folder.setting("pad_token_id") or 0) >= a.vocab_size:
            settings = changed(settings, {"pad_token_id": tokenizer.hf.pad_token_id})
        generation = {name: settings.get(name, text.get(name)) for name in ("bos_token_id", "pad_token_id")}
        generation |= folder.generation
        if sampling:  # What the model was trained under. Transformers' default top_k is 50, and 0 turns it off.
            generation = {name: value for name, value in generation.items() if name not in _OTHER_SAMPLING}
            generation |= {"do_sample": True, "temperature": sampling.temperature}
            generation |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p or 1.0}
        generation.pop("_from_model_config", None)  # With it, Transformers would prefer the config's stop ids.
        generation["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids or None
    settings["architectures"] = [family.class_name(is_classifier)]
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.hf.save_pretrained(scratch)
        if family.config_type:
            settings["auto_map"] = _carry_model_code(folder, Path(scratch))
        if family.is_wrapped:
            for file in folder.files.local.glob("*processor_config.json"):
                shutil.copyfile(file, Path(scratch) / file.name)
        _name_tokenizer_portably(Path(scratch) / "tokenizer_config.json")
        write_json(epath.Path(scratch) / "config.json", settings)
        if generation:
            write_json(epath.Path(scratch) / "generation_config.json", generation)
        return without_other_code(read_description(epath.Path(scratch)))


def changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of the settings with these changes, which also apply to a wrapper's text model."""
    updated = settings | changes
    if "text_config" in settings:
        updated["text_config"] = settings["text_config"] | changes
    return updated


def _carry_model_code(folder: ModelFolder, out: Path) -> dict[str, str]:
    """Transformers needs the maker's code for a family that it lacks. Copies it, or points to it on the Hub."""
    classes = folder.settings.get("auto_map") or {}
    if folder.files.commit:
        return {auto: name if "--" in name else f"{folder.files.name}--{name}" for auto, name in classes.items()}
    for file in folder.files.local.glob("*.py"):
        (out / file.name).write_bytes(file.read_bytes())
    return classes


def _name_tokenizer_portably(file: Path) -> None:
    """Spells two entries of the tokenizer's config as both Transformers 4 and 5 read them."""
    settings = json.loads(file.read_text(encoding="utf-8"))
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(epath.Path(file), settings)


def write_json(file: epath.Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def read_description(folder: epath.Path, names: Sequence[str] | None = None) -> dict[str, bytes]:
    """The named files, or all but weights: a user may have put a model there, and those must never be exported."""
    if names is not None:
        return {name: (folder / name).read_bytes() for name in names}
    files: dict[str, bytes] = {}
    for file in folder.iterdir():
        if file.is_dir():
            files |= {f"{file.name}/{name}": content for name, content in read_description(file).items()}
        elif not is_weight_file(file.name):
            files[file.name] = file.read_bytes()
    return files


def is_weight_file(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".index.json", "adapter_config.json"))


def write_files(out: epath.Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)

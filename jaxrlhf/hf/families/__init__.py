"""The model families. Each is a function from its config to an architecture, and a table of module names."""

import dataclasses
from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families import deepseek, encoders, gemma, glm, gpt, granite, llama, mistral, qwen
from jaxrlhf.hf.families.family import Family

# By `model_type`.
FAMILIES = {
    name: family
    for module in (llama, mistral, qwen, gemma, granite, deepseek, glm, gpt, encoders)
    for name, family in module.FAMILIES.items()
}
# Multimodal models: the prefix of their classes, and the default type of their text model.
WRAPPERS = {
    "gemma3": ("Gemma3", "gemma3_text"),
    "gemma4": ("Gemma4", "gemma4_text"),
    "mistral3": ("Mistral3", "mistral"),
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
    "qwen4": ("Qwen4", "qwen4_text"),
    "qwen4_moe": ("Qwen4Moe", "qwen4_moe_text"),
}
_OLDER_WRAPPING = ((r"^language_model\.lm_head\.", "lm_head."), (r"^language_model\.(model\.)?", "{base}."))


def register(model_type: str, family: Family) -> None:
    """Adds a family for this process, or replaces one. Call it before the run starts, as in a config file."""
    if not isinstance(family, Family):
        raise UserError(f"register takes a model_type and a Family, not {family!r}.")
    FAMILIES[model_type] = family


def family_of(settings: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """From a config.json: its family, and the settings of its text model."""
    model_type = settings.get("model_type")
    if model_type in FAMILIES:
        return FAMILIES[model_type], settings
    if model_type not in WRAPPERS:
        raise UserError(
            f"model_type {model_type!r} is not among the supported ones: {', '.join(sorted(FAMILIES | WRAPPERS))}. "
            "A dense family takes a few lines to add with jaxrlhf.families.register: see docs/how-to/families.md."
        )
    prefix, text_type = WRAPPERS[model_type]
    outer = {name: settings[name] for name in ("tie_word_embeddings", "quantization_config") if name in settings}
    inner = settings.get("text_config") or {}
    # Mistral's wrapper says that its embeddings are tied unless it was told otherwise, whatever its text model does.
    merged = outer | inner if model_type == "mistral3" else inner | outer
    text_family, text_settings = family_of({"model_type": text_type} | merged)
    wrapped = dataclasses.replace(
        text_family,
        class_prefix=prefix,
        language_class=f"{prefix}ForConditionalGeneration",
        base="model.language_model",
        renames=(*_OLDER_WRAPPING, *text_family.renames),
        is_wrapped=True,
    )
    return wrapped, text_settings

"""Reads a tokenizer's and a chat template's files, with the corrections that some models need."""

import json
import os
from pathlib import Path
from typing import Any

from jaxrlhf.data.makers_tokenizers import READERS
from jaxrlhf.errors import UserError


def read_tokenizer(path: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    settings = get_tokenizer_config(path)
    reader = READERS.get(str(settings.get("tokenizer_class")))
    if reader:
        hf = reader(path, settings)
        hf.init_kwargs.pop("auto_map", None)
        return hf
    # Beside mistral_common, which vLLM brings, a tekken.json would load as a class without Jinja templates.
    options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    config = _config_without_code(path)
    if config.model_type == "mistral3":  # Its file splits words wrongly.
        options["fix_mistral_regex"] = True
    hf = AutoTokenizer.from_pretrained(path, config=config, **options)
    of_processor = Path(path, "chat_template.json")
    if not hf.chat_template and of_processor.is_file():
        hf.chat_template = json.loads(of_processor.read_text(encoding="utf-8"))["chat_template"]
    return hf


def _config_without_code(path: str | os.PathLike[str]) -> Any:
    """Trusting a tokenizer's code must not also run the code that the model's config names."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (ValueError, OSError):
        return PreTrainedConfig()


def declared_end_ids(path: str | os.PathLike[str]) -> list[int]:
    """The EOS ids in the generation config beside the tokenizer's files."""
    try:
        declared = json.loads(Path(path, "generation_config.json").read_text(encoding="utf-8")).get("eos_token_id")
    except (OSError, ValueError, AttributeError):
        return []
    ids = declared if isinstance(declared, list) else [declared]
    return [id_ for id_ in ids if isinstance(id_, int)]


def is_own_export(path: str | os.PathLike[str]) -> bool:
    return Path(path, "jaxrlhf.json").exists()


def read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"chat_template {template!r} is neither Jinja text nor a readable file: {error}") from error
    if "{{" not in text:
        raise UserError(f"{template} is not a Jinja chat template: it prints nothing with {{{{ ... }}}}.")
    return text

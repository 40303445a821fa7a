"""A config whose models and data are stand-ins, made from each model's `config.json` alone.

On accelerators every shape follows from the config, so the unchanged stages then describe the real run's programs.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import tokenizers
from transformers import PreTrainedTokenizerFast

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model, read_architecture
from jaxrlhf.hf.names import tensor_shapes
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Network
from jaxrlhf.models.transformer import Compute
from jaxrlhf.runtime.context import Context

_ROW = {"prompt": "a", "chosen": "a", "rejected": "b", "good_answers": ["a"]}


def with_stand_ins(settings: config.Stage, scratch: Path, context: Context) -> config.Stage:
    (scratch / "rows.jsonl").write_text(json.dumps(_ROW) + "\n")

    def replaced(value: Any) -> Any:
        if isinstance(value, tuple):
            return [replaced(item) for item in value]
        if isinstance(value, config.Source):
            return config.Source(str(scratch / "rows.jsonl"), reward_prompt=value.reward_prompt)
        if isinstance(value, config.RewardFunction | config.RemoteReward):  # They take no device memory.
            return config.RewardFunction(lambda: None, name=value.name, weight=value.weight)
        if isinstance(value, config.Model | config.Critic | config.RewardModel | config.SimilarityReward):
            return _stand_in_model(value, scratch, context) if value.path else value
        if isinstance(value, config.Stage | config.Pretrain):
            changes = {field.name: replaced(getattr(value, field.name)) for field in dataclasses.fields(value)}
            changes |= {"margin_column": None} if isinstance(value, config.RewardTraining) else {}
            # An evaluation is planned whether or not one is asked for, so that none needs to be split off.
            changes |= {"eval_data": changes["data"]} if isinstance(value, config.Stage) else {}
            return dataclasses.replace(value, **changes)
        return value

    return replaced(settings)


def _stand_in_model(options: Any, scratch: Path, context: Context) -> Any:
    files = ModelFiles(options.path, options.revision)
    if files.read_json("adapter_config.json"):
        raise UserError(f"{options.path} is an adapter. Plan with its base model, and `lora` set to the same rank.")
    if (settings := files.read_json("config.json")) is None:
        raise UserError(f"{options.path} has no config.json.")
    if getattr(options, "resize_embeddings", False):
        settings["vocab_size"] = open_model(options).vocab_size
    folder = scratch / files.address.replace("/", "--")[-200:]  # One model in several roles keeps one folder.
    changes = {"path": str(folder), "revision": None}
    changes |= {"tokenizer": None, "chat_template": None} if isinstance(options, config.Model | config.Critic) else {}
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k != "auto_map"}))
        if (files.local / "generation_config.json").exists():
            shutil.copyfile(files.local / "generation_config.json", folder / "generation_config.json")
        _write_tokenizer(folder)
    _write_header(folder, settings, options, context)
    return dataclasses.replace(options, **changes)


def _write_tokenizer(folder: Path) -> None:
    words = tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2, "<other>": 3}, "<other>")
    template = "{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def _write_header(folder: Path, settings: dict[str, Any], options: Any, context: Context) -> None:
    """A safetensors file that lists the tensors that this role needs, and holds none."""
    family, architecture = read_architecture(settings, options.path)
    labels = len(settings.get("id2label") or range(2)) if getattr(options, "label", None) is not None else 1
    head = Head("linear", labels, bias=architecture.encoder)
    if not isinstance(options, config.RewardModel):
        head = Head("none" if architecture.encoder else "language")
    network = Network(architecture, head, Compute(context.mesh, jnp.float32), trained=False)
    header = {
        tensor: {"dtype": "BF16", "shape": shape, "data_offsets": [0, 0]}
        for name in network.shapes
        for tensor, shape in tensor_shapes(family, network, name).items()
    }
    file = folder / "model.safetensors"
    if file.exists():
        header |= json.loads(file.read_bytes()[8:])
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)

"""The workloads' models as local folders, so that no tool's time includes a download."""

import contextlib
import hashlib
import itertools
import json
import math
import shutil
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers

from jaxrlhf.hf.families import FAMILIES
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import read_architecture
from jaxrlhf.hf.names import Stored
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import described_weights

_POOL = 1_000_003  # Random numbers that a matrix repeats. A prime, so that its rows differ.
_SPACE, _LETTERS = "Ġ", string.ascii_lowercase  # Byte-level BPE writes a space so.
_FIRST_WORD = 2 + len(_LETTERS)


@dataclass(frozen=True)
class Shape:
    """The sizes of a model with tied embeddings."""

    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int = 151_936
    model_type: str = "qwen2"
    others: dict[str, Any] = field(default_factory=dict)  # Of its config.


def downloaded(name: str) -> str:
    files = ModelFiles(name)
    return str(files.weight_files[0].parent)


def reward_model(model: str, root: Path) -> str:
    """A copy of a language model with a random scalar head. Being a copy, it shares no memory with the reference."""
    folder = root / f"reward-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
    if folder.exists():
        return str(folder)
    with _drafted(folder) as draft:
        settings = json.loads(Path(model, "config.json").read_text())
        for file in Path(model).iterdir():
            if file.suffix in (".json", ".txt", ".jinja", ".model"):
                shutil.copyfile(file, draft / file.name)
            elif file.suffix == ".safetensors":
                shutil.copyfile(file, draft / f"base-{file.name}")
        width = settings.get("hidden_size") or settings["n_embd"]
        head = np.random.default_rng(0).normal(0, width**-0.5, (1, width)).astype(np.float32)
        safetensors.numpy.save_file({"score.weight": head}, draft / "head.safetensors", {"format": "pt"})
        places = {}
        for file in draft.glob("*.safetensors"):
            with safetensors.safe_open(file, "numpy") as tensors:
                places |= dict.fromkeys(tensors.keys(), file.name)
        (draft / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        classifier = settings["architectures"][0].removesuffix("LMHeadModel").removesuffix("ForCausalLM")
        settings |= {"architectures": [f"{classifier}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
        (draft / "config.json").write_text(json.dumps(settings))
    return str(folder)


def random_model(shape: Shape, root: Path) -> str:
    """Random bfloat16 weights, and a tokenizer of made-up words. Id 0 ends a completion."""
    folder = root / f"random-{hashlib.sha256(repr(shape).encode()).hexdigest()[:8]}"
    if folder.exists():
        return str(folder)
    settings = {
        "model_type": shape.model_type,
        "architectures": [FAMILIES[shape.model_type].class_name(is_classifier=False)],
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
        **shape.others,
    }
    with _drafted(folder) as draft:
        (draft / "config.json").write_text(json.dumps(settings))
        safetensors.numpy.save_file(_random_weights(settings), draft / "model.safetensors", {"format": "pt"})
        words = _vocabulary(shape.vocabulary)
        merges = [(word[:-1], word[-1]) for word in words[_FIRST_WORD:]]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, merges))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.save(str(draft / "tokenizer.json"))
        (draft / "tokenizer_config.json").write_text(json.dumps({"eos_token": words[0]}))
    return str(folder)


def with_tokenizer(model: str, tokenizer: str, root: Path) -> str:
    """A random model with a real byte-level tokenizer, so that real text has its usual lengths."""
    files = ModelFiles(tokenizer).local
    end = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json")).token_to_id("<|endoftext|>")
    settings = json.loads(Path(model, "config.json").read_text()) | {"eos_token_id": end}
    changes = {"tokenizer.json": (files / "tokenizer.json").read_text(), "config.json": json.dumps(settings)}
    return _edited(model, changes, root)


def with_stop_ids(model: str, stop_ids: list[int], root: Path) -> str:
    """Every tool reads them from the model's folder."""
    return _edited(model, {"generation_config.json": json.dumps({"eos_token_id": stop_ids})}, root)


def _edited(model: str, changes: dict[str, str], root: Path) -> str:
    folder = root / f"edited-{hashlib.sha256(repr((model, changes)).encode()).hexdigest()[:8]}"
    if not folder.exists():
        with _drafted(folder) as draft:
            for file in Path(model).iterdir():
                if file.name not in changes:
                    (draft / file.name).symlink_to(file)
            for name, text in changes.items():
                (draft / name).write_text(text)
    return str(folder)


def random_prompts(shape: Shape, length: int, root: Path) -> str:
    """Prompts of exactly `length` tokens for `random_model`. The last word stays free, to serve as a pad token."""
    file, words = root / f"prompts-{shape.vocabulary}-{length}.jsonl", _vocabulary(shape.vocabulary)
    rows = np.random.default_rng(0).integers(_FIRST_WORD, shape.vocabulary - 1, (256, length))
    texts = ("".join(words[token] for token in row).replace(_SPACE, " ") for row in rows)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(file)


def _vocabulary(size: int) -> list[str]:
    """Transformers takes only byte-level BPE for a Qwen2. Here each word is a shorter word and one more letter."""
    spellings = (letters for count in itertools.count(1) for letters in itertools.product(_LETTERS, repeat=count))
    words = (_SPACE + "".join(letters) for letters in spellings)
    return ["<|endoftext|>", _SPACE, *_LETTERS, *itertools.islice(words, size - _FIRST_WORD)]


def _random_weights(settings: dict[str, Any]) -> dict[str, np.ndarray]:
    random, (family, architecture) = np.random.default_rng(0), read_architecture(settings, "The random model")
    pool = random.normal(0, 0.02, _POOL).astype(ml_dtypes.bfloat16)

    def drawn(stored: Stored) -> np.ndarray:
        if stored.weight.module.endswith("norm") and (architecture.norm == "rms" or "delta" in stored.weight.module):
            return np.ones(stored.shape, ml_dtypes.bfloat16)
        return np.resize(np.roll(pool, random.integers(_POOL))[: math.prod(stored.shape)], stored.shape)

    weights = (Stored.of(family, weight) for weight in described_weights(architecture, Head("language")).values())
    return {name: drawn(stored) for stored in weights for name in stored.all_names}


@contextlib.contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """The folder appears only once it is whole."""
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    draft.rename(folder)

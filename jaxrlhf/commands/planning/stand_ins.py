"""A config whose models and data are stand-ins, made from each model's `config.json` alone.

The data's lengths reach the config's limits, so the unchanged stages describe the largest programs of a real run.
"""

import contextlib
import dataclasses
import json
import logging
import re
import shutil
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from jaxrlhf import Step, config
from jaxrlhf.config.sources import PLAYED_BY
from jaxrlhf.errors import UserError
from jaxrlhf.hf.description import changed
from jaxrlhf.hf.families.family import Family
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model, read_architecture
from jaxrlhf.hf.names import Stored
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import described_weights

# For some families Transformers makes any tokenizer byte-level, and such a one writes a space as Ġ.
_VOCABULARY = {token: index for index, token in enumerate(["<end>", *string.ascii_letters, *". Ġ"])}
LETTER_IDS = (1, 2)
_ROWS = 256
_MEDIAN_SHARE = 0.3
_SIGMA = 0.7
# Settings that name a column, or make the number of calls in a step depend on what a model gives.
_SWITCHED_OFF: dict[str, Any] = {
    "margin_column": None,
    "max_update_kl": None,
    "resample_rounds": 0,
    "mask_unfinished": False,
    "pass_reward": None,
}


def mixed_lengths(random: np.random.Generator, limit: int, count: int) -> np.ndarray:
    """Random lengths that are log-normal around 30% of the limit, and cut off at it."""
    limit = max(limit, 1)
    lengths = random.lognormal(np.log(_MEDIAN_SHARE * limit), _SIGMA, count)
    return np.clip(lengths, 1, limit).astype(int)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turns the log off, since what it says of the stand-ins would mislead."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def with_stand_ins(settings: config.Stage) -> Iterator[config.Stage]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        positions: list[int] = []  # Of each model.

        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return [replaced(item) for item in value]
            if isinstance(value, config.Rollout):  # Each source says whether it has turns.
                changes: dict[str, Any] = dict.fromkeys((*PLAYED_BY, "max_episode_tokens", "response_template"))
                return dataclasses.replace(value, tools=(), **changes)
            # These take no device memory.
            if isinstance(value, config.RewardFunction | config.RemoteReward | config.JudgeReward):
                return config.RewardFunction(_full_marks, name=value.name, weight=value.weight)
            if isinstance(value, config.RewardModel | config.SimilarityReward):
                return _stand_in_model(value, scratch)[0]
            if isinstance(value, config.Model | config.Critic) and value.path:
                value, limit = _stand_in_model(value, scratch)
                positions.append(limit)
            return value

        fields = {field.name: replaced(getattr(settings, field.name)) for field in dataclasses.fields(settings)}
        fields |= {name: value for name, value in _SWITCHED_OFF.items() if name in fields}
        if callable(fields.get("advantage")):  # It runs on the host, and might refuse made-up rewards.
            fields["advantage"] = "reinforce++"
        fields |= _stand_in_data(settings, scratch, min(positions, default=0), replaced)
        yield type(settings)(**fields)


class _OneTurn:
    """How many turns an episode takes cannot be known, so the time is for one. The memory is for them all."""

    def step(self, message: Any) -> Step:
        return Step(None, 1.0, done=True)


def _full_marks(completions: list[Any]) -> list[float]:
    return [1.0] * len(completions)


def _stand_in_data(
    settings: config.Stage, scratch: Path, positions: int, replaced: Callable[[Any], Any]
) -> dict[str, Any]:
    """Rows of mixed lengths, within the config's limits and the models' positions."""
    random = np.random.default_rng(0)

    def text(length: int) -> str:
        return "".join(random.choice(["a", "b"], length))

    def prompt(tokens: int) -> dict[str, Any]:
        return {"prompt": text(max(tokens - 1, 1)), "good_answers": ["a"]}  # The template ends each turn with a token.

    def pair(tokens: int) -> dict[str, Any]:
        half = max(tokens // 2 - 2, 0)
        return {"prompt": text(half + 1), "chosen": "a" + text(half), "rejected": "b" + text(half)}

    def sources(given: Any, make_row: Any, limit: int, count: int = _ROWS) -> list[config.Source]:
        file = scratch / f"{make_row.__name__}s.jsonl"
        lengths = [limit, *mixed_lengths(random, limit, count - 1)]
        file.write_text("".join(json.dumps(make_row(n)) + "\n" for n in lengths))
        return [config.Source(str(file), reward_prompt=source.reward_prompt) for source in given]

    changes: dict[str, Any] = {}
    if isinstance(settings, config.Online):
        tasks = settings.tasks
        pretrain = settings.pretrain
        room = max(task.rollout.max_episode_tokens or task.rollout.max_new_tokens for task in tasks)
        longest_prompt = min(settings.rollout.max_prompt_tokens, positions - room)
        plain = sources([task.source for task in tasks], prompt, longest_prompt)
        data = [
            _with_task(source, task.rollout, replaced(task.rewards)) for source, task in zip(plain, tasks, strict=True)
        ]
        if pretrain:
            texts = sources(pretrain.data, pair, min(pretrain.max_tokens, positions))
            changes["pretrain"] = dataclasses.replace(pretrain, data=texts)
    elif isinstance(settings, config.Offline):
        data = sources(settings.data, pair, min(settings.max_tokens, positions), max(settings.batch_size, _ROWS))
    else:
        return changes
    # An evaluation is planned whether or not one is asked for, so that none needs to be split off.
    count = len(settings.data)
    return changes | {"data": data[:count], "eval_data": data[count:] or data}


def _with_task(source: config.Source, rollout: config.Rollout, rewards: list[config.Reward]) -> config.Source:
    source = dataclasses.replace(source, rewards=rewards, max_new_tokens=rollout.max_new_tokens)
    if not rollout.has_turns:
        return source
    return dataclasses.replace(
        source, environment=_OneTurn, max_turns=rollout.max_turns, max_episode_tokens=rollout.max_episode_tokens
    )


def _stand_in_model(options: Any, scratch: Path) -> tuple[Any, int]:
    """The options with the stand-in's path, and the model's number of positions."""
    files = ModelFiles(options.path, options.revision)
    if files.read_json("adapter_config.json"):
        raise UserError(f"{options.path} is an adapter. Plan with its base model, and `lora` set to the same rank.")
    settings = files.read_json("config.json")
    if settings is None:
        raise UserError(f"{options.path} has no config.json.")
    if getattr(options, "resize_embeddings", False):
        resized = open_model(options)
        settings = changed(settings, {resized.family.vocab_setting: resized.vocab_size})
    folder = scratch / files.address.replace("/", "--")[-200:]  # One model in several roles keeps one folder.
    changes: dict[str, Any] = {"path": str(folder), "revision": None}
    if isinstance(options, config.Model | config.Critic):
        changes.update(tokenizer=None, chat_template=None)
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k != "auto_map"}))
        if (files.local / "generation_config.json").exists():
            shutil.copyfile(files.local / "generation_config.json", folder / "generation_config.json")
        _write_tokenizer(folder)
    family, architecture = read_architecture(settings, options.path)
    _write_header(folder, family, architecture, _head_of(options, settings, architecture))
    return dataclasses.replace(options, **changes), architecture.max_positions


def _write_tokenizer(folder: Path) -> None:
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(_VOCABULARY, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def _head_of(options: Any, settings: dict[str, Any], architecture: Architecture) -> Head:
    if not isinstance(options, config.RewardModel):
        return Head("none" if architecture.encoder else "language")
    if options.label is None:
        labels = 1
    elif settings.get("id2label"):
        labels = len(settings["id2label"])
    else:
        labels = 2
    return Head("linear", labels, bias=architecture.encoder)


def _write_header(folder: Path, family: Family, architecture: Architecture, head: Head) -> None:
    """A safetensors file that lists the tensors that this role needs, and holds none."""
    header: dict[str, Any] = {}
    for weight in described_weights(architecture, head).values():
        stored = Stored.of(family, weight)
        for tensor in stored.all_names:
            header[tensor] = {"dtype": "BF16", "shape": stored.shape, "data_offsets": [0, 0]}
    if not architecture.encoder:  # An actor in the same folder passes over a head of this name.
        header = {re.sub(r"^score\.", "v_head.", tensor): entry for tensor, entry in header.items()}
    file = folder / "model.safetensors"
    if file.exists():
        header |= json.loads(file.read_bytes()[8:])
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)

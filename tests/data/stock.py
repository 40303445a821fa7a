"""The real chat templates that TRL ships, each on a tiny tokenizer that knows its control tokens."""

import functools
import importlib.util
import re
from pathlib import Path

from tests.data.helpers import tiny_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
_CONTROL = re.compile(
    r"<\|[\w.\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?(?:start_of_turn|end_of_\w+|user|assistant|system)>"
)


@functools.cache
def stock_tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny_tokenizer(template=template)
    roles = ["<|user|>", "<|assistant|>", "<|system|>"]  # Some templates put these together from pieces.
    roles += ["<|constrain|>"] if name == "gptoss" else []  # Only the model writes it.
    tokenizer.hf.add_special_tokens({"additional_special_tokens": sorted({*_CONTROL.findall(template), *roles})})
    return tokenizer

"""Names prepared data by all that went into it, so that a stale entry is never found."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from jaxrlhf.config import Source
from jaxrlhf.config.sources import TASK_FIELDS
from jaxrlhf.data.tokenizer import Tokenizer


def cache_key(source: Source, content_hash: str, tokenizer: Tokenizer, options: tuple[Any, ...]) -> str:
    """`content_hash` is of the files, or of the rows that `map_fn` has made of them."""
    # The path is in the key because the stored counts name files. These others change no example, or are in `options`.
    unset: dict[str, Any] = dict.fromkeys(("map_fn", "label", *TASK_FIELDS))
    settings = dataclasses.replace(source, weight=1.0, max_bad_fraction=0.0, max_long_fraction=0.0, **unset)
    parts = (_code_version(), content_hash, tokenizer.fingerprint(), settings, options)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@functools.cache
def _code_version() -> str:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    libraries = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    return f"{hashlib.sha256(code).hexdigest()} {libraries} {sys.version_info[:2]}"

"""A run's `config.json`: what the run was started with, and which changes a resume may make."""

import dataclasses
import fnmatch
import functools
import importlib.metadata
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.checks import Checked

FORMAT_VERSION = 1
_DATA_RULES = 2  # Raise it when a correction gives some rows other ids or masks, and list those in docs/upgrading.md.
_LIBRARIES = ("jaxrlhf", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")

_PLACES = ("run_dir", "*.path", "*.base")  # Data and models are compared by content, wherever they lie.
# These change only speed, memory, length or what is logged.
_MAY_CHANGE = (
    *_PLACES,
    *("steps", "epochs", "mesh", "microbatch_tokens", "checkpoint", "rollout.engine"),
    *("eval_data", "eval_every", "eval_greedy", "wandb"),
    *("*.revision", "*.remat", "*.attention", "*.trust_remote_code", "*.max_bad_fraction", "*.encoding"),
    *(f"rewards*.{name}" for name in ("name", "timeout", "retries", "batch_size", "concurrency", "token_env")),
)


def make_record(settings: config.Stage, fingerprints: dict[str, str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "config": _plain(settings),
        "fingerprints": fingerprints,
        "data_rules": _DATA_RULES,
        "versions": {name: _version(name) for name in _LIBRARIES},
    }


def changes_between(old: dict[str, Any], new: dict[str, Any], *, between_hosts: bool = False) -> list[str]:
    """What differs between two records in a way that shapes the result, in words."""
    free, was, now = _PLACES if between_hosts else _MAY_CHANGE, old["fingerprints"], new["fingerprints"]
    differing = [name for name in was if name not in free and was[name] != now.get(name, was[name])]
    contents = [f"the content of the {name} differs" for name in differing]
    if "data" in differing and old.get("data_rules", 1) < new.get("data_rules", 1):
        contents.append("if the files are the same, this version reads some rows more correctly (docs/upgrading.md)")
    return [*_differences(old["config"], new["config"], "", free), *contents]


def _differences(old: Any, new: Any, path: str, free: tuple[str, ...]) -> Iterator[str]:
    if any(fnmatch.fnmatchcase(path, pattern) for pattern in free):
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        # A version without a field did what that field's default does.
        for name, value in (_defaults(new["type"]) | old).items():
            yield from _differences(value, new.get(name), f"{path}.{name}".lstrip("."), free)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, items in enumerate(zip(old, new, strict=True)):
            yield from _differences(*items, f"{path}[{index}]", free)
    elif old != new:
        yield f"{path or 'the stage'} was {_brief(old)} and is {_brief(new)}"


def _defaults(type_name: str) -> dict[str, Any]:
    fields = dataclasses.fields(getattr(config, type_name, Checked))
    return {field.name: _plain(field.default) for field in fields if field.default is not dataclasses.MISSING}


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    return value["type"] if isinstance(value, dict) else repr(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Checked):
        fields = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, config.RemoteReward):  # A URL may carry a password or a key.
            fields["url"] = re.sub(r"(?<=//)[^/]*@|\?.*", "", value.url)
        return {"type": type(value).__name__, **fields}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, functools.partial):
        return _plain(value.func)
    if callable(value):
        is_verifier = type(value).__module__ == "jaxrlhf.verifiers"
        return repr(value) if is_verifier else getattr(value, "__qualname__", type(value).__qualname__)
    return value


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None

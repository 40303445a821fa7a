"""A config in the form that a record holds, and the values that a run keeps for the settings that it left open."""

import dataclasses
import fnmatch
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.checks import Checked
from jaxrlhf.config.rows import Rows
from jaxrlhf.redaction import redact

Plain = dict[str, Any]

# A run keeps the value that it began with, unless one of the settings from which that followed has changed.
# The record may be someone else's, so no path, address or permission belongs here.
_KEPT = {
    "*.learning_rate": ("type",),
    "*.dtype": (),
    "*.lora.experts": (),
    "kl.placement": ("type",),
    "kl.estimator": ("type", "kl.placement"),
    "truncation_correction": ("rollout.top_k", "rollout.top_p"),
    "importance_correction": (
        *("rollout.engine.type", "rollout.engine.max_staleness", "rollout.extra_prompts"),
        *("actor.dtype", "importance_mask"),
    ),
    "credit_turns": (),
    "beta": ("type", "loss"),
    "*desirable_weight": ("desirable_weight", "undesirable_weight"),
    "rollout.max_age": ("rollout.extra_prompts", "rollout.prompts_per_step", "rollout.engine.max_staleness"),
    "rollout.stop_token_ids": ("type",),
    "rollout.judge_cut_turns": (),
    "*rewards*.text_pair": (),
    "*rewards*.truncate": (),
}


def kept_values(record: dict[str, Any], settings: Checked) -> Plain:
    """By path, what the recorded run used for the settings that this config leaves open, as the run's own did."""
    used = by_path(record["config"])
    was = as_given(record)
    now = by_path(plain(settings))

    def is_unchanged(path: str) -> bool:
        return was.get(path) == now.get(path)

    kept: Plain = {}
    for pattern, causes in _KEPT.items():
        paths = fnmatch.filter([path for path in record["given"] if path in now], pattern)
        kept |= {path: used[path] for path in paths if all(map(is_unchanged, (path, *causes)))}
    if record["given"].get("steps") and is_unchanged("steps") and settings.epochs:  # type: ignore[attr-defined]
        kept["steps"] = None  # An earlier release ignored it, and went by `epochs`.
    return kept


def as_given(record: dict[str, Any]) -> Plain:
    """By path, the settings as the config had them."""
    return by_path(record["config"]) | record["given"]


def by_path(settings: Plain) -> Plain:
    """Each value that is not itself a part, under the name that an override would use."""
    values: Plain = {}
    for prefix, part in parts_of(settings):
        values |= {prefix + name: value for name, value in part.items() if not any(_parts_in(name, value))}
    return values


def parts_of(part: Plain, prefix: str = "") -> Iterator[tuple[str, Plain]]:
    """Yields a plain config and each part in it, each with the prefix of its settings' paths."""
    yield prefix, part
    for name, value in part.items():
        for path, inner in _parts_in(name, value):
            yield from parts_of(inner, f"{prefix}{path}.")


def _parts_in(name: str, value: Any) -> Iterable[tuple[str, Plain]]:
    if isinstance(value, list):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value) if isinstance(item, dict)]
    return [(name, value)] if isinstance(value, dict) else []


def plain(value: Any) -> Any:
    """The value in a form that JSON can hold, and without secrets."""
    if isinstance(value, Checked):
        fields = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, config.RemoteReward | config.JudgeReward):  # A URL may carry a password or a key.
            fields["url"] = redact(re.sub(r"(?<=//)[^/]*@|\?.*", "", value.url))
        if isinstance(value, config.MCP):  # So may these. Its tools' schemas are in the data's fingerprint.
            fields |= {"server": "not recorded", "env": "not recorded"}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, Rows):
        return repr(value)
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return json.dumps(redact(value), sort_keys=True, default=plain)
    if isinstance(value, functools.partial):
        return plain(value.func)
    if callable(value):
        is_verifier = type(value).__module__ == "jaxrlhf.verifiers"
        return repr(value) if is_verifier else getattr(value, "__qualname__", type(value).__qualname__)
    return redact(value)

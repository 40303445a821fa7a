"""A run's `config.json`: what the run was started with, and which changes a resume may make."""

import dataclasses
import fnmatch
import functools
import importlib.metadata
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.checks import Checked
from jaxrlhf.config.rows import Rows
from jaxrlhf.storage.function_code import digests_of, edited_parts

FORMAT_VERSION = 1
_DATA_RULES = 2  # Raise it when a correction gives some rows other ids or masks, and list those in CHANGELOG.md.
_LIBRARIES = ("jaxrlhf", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")

_ENVIRONMENTS = ("environment", "environment_factory")
_PLACES = ("run_dir", "*.path", "*.base")  # Data and models are compared by content, wherever they lie.
# These change only speed, memory, length or what is logged.
_MAY_CHANGE = (
    *_PLACES,
    *("steps", "epochs", "mesh", "microbatch_tokens", "checkpoint", "keep_rollouts", "rollout.engine"),
    *("eval_data", "eval_every", "eval_greedy", "eval_samples", "eval_temperature", "pass_*", "wandb"),
    *("rollout.tool_timeout", "rollout.tool_concurrency", "rollout.tools*.token_env"),
    *("data[[]*].label", "pretrain.data*.label"),
    *("*.revision", "*.remat", "*.attention", "*.experts"),
    *("*.trust_remote_code", "*.max_bad_fraction", "*.encoding"),
    *(f"rewards*.{name}" for name in ("name", "timeout", "retries", "on_error", "isolate", "workers")),
    *(f"rewards*.{name}" for name in ("batch_size", "concurrency", "token_env")),
)


def make_record(settings: config.Stage, fingerprints: dict[str, str], stop_ids: Sequence[int] = ()) -> dict[str, Any]:
    rewards = enumerate(getattr(settings, "rewards", ()))
    functions = {f"rewards[{i}]": reward.fn for i, reward in rewards if isinstance(reward, config.RewardFunction)}
    functions |= {name: fn for name in ("advantage", "policy_loss") if callable(fn := getattr(settings, name, None))}
    if isinstance(settings, config.Online):
        rollout = settings.rollout
        functions |= {f"rollout.tools[{i}]": tool for i, tool in enumerate(rollout.tools) if callable(tool)}
        functions |= {f"rollout.{name}": made for name in _ENVIRONMENTS if (made := getattr(rollout, name))}
    return {
        "format_version": FORMAT_VERSION,
        "config": _plain(settings),
        "fingerprints": fingerprints,
        "stop_ids": sorted(stop_ids),
        "functions": {place: digests_of(fn) for place, fn in functions.items()},
        "data_rules": _DATA_RULES,
        "versions": {name: _version(name) for name in _LIBRARIES},
    }


def changes_between(old: dict[str, Any], new: dict[str, Any], *, between_hosts: bool = False) -> list[str]:
    """What differs between two records in a way that shapes the result, in words."""
    free = _PLACES if between_hosts else _MAY_CHANGE
    changes = list(_differences(old["config"], new["config"], "", free))
    was, now = _by_position(old["fingerprints"]), _by_position(new["fingerprints"])
    differing = [now[key][0] for key in was if key in now and key not in free and was[key][1] != now[key][1]]
    changes += [f"the content of the {name} differs" for name in differing]
    if "data" in differing and old.get("data_rules", 1) < new.get("data_rules", 1):
        changes.append("if the files are the same, this version reads some rows more correctly (CHANGELOG.md)")
    if old.get("stop_ids", new["stop_ids"]) != new["stop_ids"] and not any("stop_token_ids" in c for c in changes):
        changes.append(f"the stop tokens were {old['stop_ids']} and are {new['stop_ids']}")
    changes += _edits(old, new, "code", "the code of {function} was edited")
    return changes if between_hosts else changes + _edits(old, new, "arguments", "{function} has other arguments")


def doubtful_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What may be an edit, or may be meant to differ at each start."""
    return _edits(old, new, "values", "{function} holds other values")


def _by_position(fingerprints: dict[str, str]) -> dict[Any, tuple[str, str]]:
    """A reward's name may change, so what belongs to rewards is matched by its kind and its order."""
    found: dict[Any, tuple[str, str]] = {}
    for name, fingerprint in fingerprints.items():
        kind, is_reward, _ = name.partition("reward ")
        key = next((kind, n) for n in itertools.count() if (kind, n) not in found) if is_reward else name
        found[key] = name, fingerprint
    return found


def _edits(old: dict[str, Any], new: dict[str, Any], kind: str, words: str) -> list[str]:
    edits = []
    for place, was in old.get("functions", {}).items():  # Version 0.1.0 recorded none.
        if place in new["functions"] and (parts := edited_parts(was, new["functions"][place], kind)):
            names = ", ".join(filter(None, parts))
            function = f"{place}.fn" if place.startswith("rewards") else place
            edits.append(words.format(function=function) + (f" ({names})" if names else ""))
    return edits


def _differences(old: Any, new: Any, path: str, free: tuple[str, ...]) -> Iterator[str]:
    if any(fnmatch.fnmatchcase(path, pattern) for pattern in free):
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        # A version without a field did what that field's default does.
        for name, value in (old | _defaults(new["type"]) | old).items():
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
        if isinstance(value, config.RemoteReward | config.JudgeReward):  # A URL may carry a password or a key.
            fields["url"] = re.sub(r"(?<=//)[^/]*@|\?.*", "", value.url)
        if isinstance(value, config.MCP):  # So may a command. Its tools' schemas are in the data's fingerprint.
            fields["server"] = "not recorded"
        return {"type": type(value).__name__, **fields}
    if isinstance(value, Rows):
        return repr(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, default=_plain)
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

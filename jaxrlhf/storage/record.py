"""A run's `config.json`: what the run was started with, and which changes a resume may make."""

import collections
import fnmatch
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.checks import Checked
from jaxrlhf.config.sources import PLAYED_BY
from jaxrlhf.errors import UserError
from jaxrlhf.redaction import redact, same_but_for_secrets
from jaxrlhf.storage.earlier_records import completed
from jaxrlhf.storage.function_code import digests_of, edited_parts
from jaxrlhf.storage.recorded_settings import as_given, by_path, plain

FORMAT_VERSION = 1
_DATA_RULES = 2  # Raise it when a correction gives some rows other ids or masks, and list those in CHANGELOG.md.
_LIBRARIES = ("jaxrlhf", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")

_TRAINED = ("actor", "critic", "model")
_PLACES = ("run_dir", "*.path", "*.base")  # Data and models are compared by content, wherever they lie.
# These change only speed, memory, length or what is logged.
_MAY_CHANGE = (
    *_PLACES,
    *("steps", "epochs", "mesh", "microbatch_tokens", "checkpoint", "keep_rollouts", "rollout.engine"),
    *("engine", "keep"),  # Of a `Policy`.
    *("eval_data", "eval_every", "eval_greedy", "eval_samples", "eval_temperature", "pass_*", "wandb"),
    *("rollout.tool_timeout", "rollout.tool_concurrency", "*.tools*.token_env", "*.tools*.env"),
    *("data[[]*].label", "pretrain.data*.label"),
    *("*.revision", "*.remat", "*.optimizer.offload", "*.attention", "*.experts"),
    *("*.trust_remote_code", "*.max_bad_fraction", "*.max_long_fraction", "*.encoding"),
    *(f"*rewards*.{name}" for name in ("name", "timeout", "retries", "on_error", "isolate", "workers")),
    *(f"*rewards*.{name}" for name in ("batch_size", "concurrency", "token_env")),
)
# A resume may change these too, but they decide how far the samples are from the trainer's own.
_SAMPLER = ("engine.type", "rollout.engine.type", "rollout.engine.max_staleness")


def make_record(
    settings: Checked,
    fingerprints: dict[str, str],
    stop_ids: Sequence[int] = (),
    given: Checked | None = None,
) -> dict[str, Any]:
    """`settings` has the values in effect, and `given` is the config as the user wrote it."""
    recorded = plain(settings)
    used = by_path(recorded)
    written = by_path(plain(given or settings))
    functions = _users_functions(settings)
    return {
        "format_version": FORMAT_VERSION,
        "config": recorded,
        "given": {path: value for path, value in written.items() if value != used.get(path)},
        "fingerprints": fingerprints,
        "stop_ids": sorted(stop_ids),
        "functions": {place: digests_of(fn) for place, fn in functions.items()},
        "data_rules": _DATA_RULES,
        "versions": {name: _version(name) for name in _LIBRARIES},
    }


def _users_functions(settings: Checked) -> dict[str, Any]:
    """The functions in a config that shape the result, by their paths."""
    functions: dict[str, Any] = {}
    for name in ("advantage", "policy_loss"):
        fn = getattr(settings, name, None)
        if callable(fn):
            functions[name] = fn
    for role in _TRAINED:
        model = getattr(settings, role, None)
        if model and callable(model.optimizer.algorithm):
            functions[f"{role}.optimizer.algorithm"] = model.optimizer.algorithm
    if isinstance(settings, config.Online):
        functions |= _weight_functions("data", settings.data)
        if settings.pretrain:
            functions |= _weight_functions("pretrain.data", settings.pretrain.data)
        functions |= _reward_functions("rewards", settings.rewards)
        functions |= _turn_functions("rollout", settings.rollout)
        for index, source in enumerate(settings.data):
            functions |= _reward_functions(f"data[{index}].rewards", source.rewards or ())
            functions |= _turn_functions(f"data[{index}]", source)
    return functions


def _weight_functions(path: str, sources: Sequence[config.Source]) -> dict[str, Any]:
    return {f"{path}[{i}].weight": source.weight for i, source in enumerate(sources) if callable(source.weight)}


def _reward_functions(path: str, rewards: Sequence[config.Reward]) -> dict[str, Any]:
    return {f"{path}[{i}]": reward.fn for i, reward in enumerate(rewards) if isinstance(reward, config.RewardFunction)}


def _turn_functions(path: str, part: config.Rollout | config.Source) -> dict[str, Any]:
    tools = {f"{path}.tools[{i}]": tool for i, tool in enumerate(part.tools or ()) if callable(tool)}
    return tools | {f"{path}.{name}": getattr(part, name) for name in PLAYED_BY if getattr(part, name)}


def changes_between(old: dict[str, Any], new: dict[str, Any], *, between_hosts: bool = False) -> list[str]:
    """What differs between two records in a way that shapes the result, in words."""
    old = completed(old)
    free = _PLACES if between_hosts else _MAY_CHANGE
    left_open = [] if between_hosts else _left_open(old, new)

    def is_free(path: str) -> bool:
        return path in left_open or _matches(path, free)

    changes = list(_differences(old["config"], new["config"], "", is_free))
    was = _by_position(old["fingerprints"])
    now = _by_position(new["fingerprints"])
    differing = [now[key][0] for key in was if key in now and key not in free and was[key][1] != now[key][1]]
    changes += [f"the content of the {name} differs" for name in differing]
    if "data" in differing and old.get("data_rules", 1) < new.get("data_rules", 1):
        changes.append("if the files are the same, this version reads some rows more correctly (CHANGELOG.md)")
    if old.get("stop_ids", new["stop_ids"]) != new["stop_ids"] and not any("stop_token_ids" in c for c in changes):
        changes.append(f"the stop tokens were {old['stop_ids']} and are {new['stop_ids']}")
    changes += _edits(old, new, "code", "the code of {function} was edited")
    if not between_hosts:
        changes += _edits(old, new, "arguments", "{function} has other arguments")
    return changes


def require_same_state(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses the changes for which a checkpoint has no arrays, even where changes are allowed."""
    was = _state_settings(completed(old))
    now = _state_settings(new)
    for path in was:
        if path in now and was[path] != now[path]:
            raise UserError(
                f"{path} was {was[path]} and is {now[path]}, which the checkpoint's state does not fit. "
                "Set it back, or `export` the run and start a new one from that model."
            )


def _state_settings(record: dict[str, Any]) -> dict[str, str]:
    """By path and in words, the settings that decide which arrays a checkpoint has."""
    settings = by_path(record["config"])
    found: dict[str, str] = {}
    for role in _TRAINED:
        path = f"{role}.optimizer.algorithm"
        if path in settings:
            found[path] = "a function" if path in record.get("functions", {}) else repr(settings[path])
    found |= {path: repr(value) for path, value in settings.items() if path.endswith(".lora.experts")}
    return found | {"kl.reference_ema": "None" if settings.get("kl.reference_ema") is None else "set"}


def doubtful_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Changes that are recorded but not refused: another sampler, a default that has moved, or a possible edit."""
    old = completed(old)
    was = by_path(old["config"])
    now = by_path(new["config"])
    paths = [*_SAMPLER, *(path for path in _left_open(old, new) if not _matches(path, _MAY_CHANGE))]
    # None is a value that the record does not have.
    differing = [path for path in paths if None not in (was.get(path), now.get(path)) and was[path] != now[path]]
    changes = [_in_words(path.removesuffix(".type"), was[path], now[path]) for path in differing]
    return changes + _edits(old, new, "values", "{function} holds other values")


def _left_open(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The settings that neither config has a value for."""
    was = as_given(old)
    now = as_given(new)
    return [path for path, value in now.items() if value is None and path in was and was[path] is None]


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def _by_position(fingerprints: dict[str, str]) -> dict[Any, tuple[str, str]]:
    """A reward's name may change, so what belongs to rewards is matched by its kind and its order."""
    found: dict[Any, tuple[str, str]] = {}
    seen: collections.Counter[str] = collections.Counter()
    for name, fingerprint in fingerprints.items():
        kind, is_reward, _ = name.partition("reward ")
        if is_reward:
            found[kind, seen[kind]] = name, fingerprint
            seen[kind] += 1
        else:
            found[name] = name, fingerprint
    return found


def _edits(old: dict[str, Any], new: dict[str, Any], kind: str, words: str) -> list[str]:
    edits = []
    for place, was in old.get("functions", {}).items():  # Version 0.1.0 recorded none.
        if place not in new["functions"]:
            continue
        parts = edited_parts(was, new["functions"][place], kind)
        if parts:
            names = ", ".join(filter(None, parts))
            function = f"{place}.fn" if "rewards[" in place else place
            edits.append(words.format(function=function) + (f" ({names})" if names else ""))
    return edits


def _differences(old: Any, new: Any, path: str, is_free: Callable[[str], bool]) -> Iterator[str]:
    if is_free(path):
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        for name, value in new.items():
            yield from _differences(old.get(name), value, f"{path}.{name}".lstrip("."), is_free)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, items in enumerate(zip(old, new, strict=True)):
            yield from _differences(*items, f"{path}[{index}]", is_free)
    elif not same_but_for_secrets(old, new):
        yield _in_words(path or "the stage", old, new)


def _in_words(path: str, old: Any, new: Any) -> str:
    return redact(f"{path} was {_brief(old)} and is {_brief(new)}")  # An earlier release may have recorded a secret.


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    return value["type"] if isinstance(value, dict) else repr(value)


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None

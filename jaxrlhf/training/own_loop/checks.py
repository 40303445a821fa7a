"""Checks the episodes, advantages and metrics that a user's loop hands over, before anything changes."""

import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from jaxrlhf.data.episode import Branch, Episode
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.rewards.keywords import as_plain_data
from jaxrlhf.runtime import hosts


def checked_episodes(given: Any, folder: ModelFolder, max_tokens: int) -> list[Episode]:
    if not isinstance(given, Iterable):
        raise UserError(f"`episodes` must be a list, even of one episode, not a {type(given).__name__}.")
    episodes = list(given)
    for index, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise UserError(f"episodes[{index}] is a {type(episode).__name__}. Get episodes from `sample` or `encode`.")
        for branch in episode.all_branches:
            _check_branch(branch, f"episodes[{index}]", folder, max_tokens)
    return episodes


def _check_branch(branch: Branch, title: str, folder: ModelFolder, max_tokens: int) -> None:
    ids = branch["prompt_ids"] + branch["completion_ids"]
    if len(ids) > max_tokens:
        raise UserError(f"{title} has {len(ids)} tokens, over max_tokens={max_tokens}.")
    if not len(branch["completion_ids"]) == len(branch["completion_mask"]) == len(branch["logprobs"]):
        raise UserError(f"{title} needs a `completion_mask` and `logprobs` as long as `completion_ids`.")
    if max(ids, default=0) >= folder.vocab_size:
        raise UserError(f"{title} has the token {max(ids)}, which {folder.name} does not have.")


def plain_line(episode: Episode, step: int) -> dict[str, Any]:
    """The episode as a line of `rollouts/`. The user may have put arrays and other objects into it."""
    line = episode.as_line() | {"step": step}
    try:
        line["reward"] = float(episode.reward)
        line["advantage"] = float(episode.advantage)
        line["rewards"] = {str(name): float(value) for name, value in episode.rewards.items()}
    except (TypeError, ValueError) as error:
        raise UserError(f"An episode's `reward`, `advantage` and `rewards` must be numbers: {error}") from error
    return line | {name: as_plain_data(line[name]) for name in ("columns", "extra") if name in line}


def mask_of(episode: Episode) -> np.ndarray:
    """The mask of its sampled tokens, along its `completion_ids` and then along those of its other branches."""
    return np.concatenate([np.array(branch["completion_mask"], bool) for branch in episode.all_branches])


def token_advantages(advantages: Any, episodes: Sequence[Episode]) -> np.ndarray:
    """[sampled tokens], from one number for all episodes, or a number or an array for each."""
    if hasattr(advantages, "__array__"):  # A JAX array would compile a program for its items.
        advantages = np.asarray(advantages)
    if isinstance(advantages, Mapping | Set):
        raise UserError(f"`advantages` must be a list or an array, not a {type(advantages).__name__}.")
    advantages = list(advantages) if np.iterable(advantages) else [advantages] * len(episodes)
    if len(advantages) != len(episodes):
        raise UserError(
            f"`advantages` has {len(advantages)} entries for {len(episodes)} episodes. Give one for each. "
            "If it has a row for each group, flatten it."
        )
    found = []
    for index, (advantage, episode) in enumerate(zip(advantages, episodes, strict=True)):
        mask = mask_of(episode)
        values = _as_floats(advantage)
        if values is None or not np.isfinite(values).all():
            raise UserError(f"advantages[{index}] must be finite, but is {advantage!r:.100}.")
        if values.ndim and values.shape != mask.shape:
            of_branches = ", with those of its `branches`" if episode.branches else ""
            raise UserError(
                f"advantages[{index}] has the shape {values.shape}. Give a number, or one for each of that episode's "
                f"{len(mask)} `completion_ids`{of_branches}."
            )
        found.append(np.broadcast_to(values, mask.shape)[mask])
    return np.concatenate(found)


def checked_metrics(metrics: Any, step: int) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise UserError(f"`metrics` must be a dict of numbers, not {metrics!r:.100}.")
    line = {}
    for name, value in metrics.items():
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not (isinstance(name, str) and isinstance(number, numbers.Real)):
            raise UserError(f"A metric is a name and one number, not {name!r:.100}: {value!r:.100}.")
        line[name] = int(number) if isinstance(number, numbers.Integral) else float(number)
    if line.pop("step", step) != step:
        raise UserError(f"A line's `step` is the policy's own, which is {step}. Give that metric another name.")
    return line


def require_same_on_hosts(call: str, *arguments: Any) -> None:
    """Each host holds a part of every batch, so hosts that differ would train on a mixture, or wait for ever."""
    if hosts.count() > 1:
        digests = hosts.gather(zlib.crc32(repr((call, arguments)).encode()))
        differing = [host for host, digest in enumerate(digests) if digest != digests[0]]
        if differing:
            raise UserError(
                f"Host {differing[0]} and host 0 differ in a call of `{call}`. All hosts must make the same calls with "
                "the same arguments, so seed your random numbers alike."
            )


def _as_floats(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
        with np.errstate(over="ignore"):
            return None if array.dtype.kind in "OSUc" else array.astype(np.float32)
    except (TypeError, ValueError):
        return None

"""What a reward function is given, by the names that TRL's GRPO trainer has for it."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrlhf.user_code import accepted_keywords

if TYPE_CHECKING:  # A worker process imports this module, and should not pay for Transformers.
    from jaxrlhf.data.episode import Episode

_FOR_EACH_EPISODE = ("prompts", "completions", "completion_ids")
# The run gives these unless a column has that name, or the function has its own default for it.
_UNLESS_TAKEN = ("source", "step", "trainer_state", "log_metric", "log_extra")


class TrainerState(NamedTuple):
    step: int = 0  # The one that is being trained, from 1. In an evaluation, the last that is done.
    global_step: int = 0  # Steps that are done.
    max_steps: int = 0
    epoch: float = 0.0


AT_THE_START = TrainerState()


@dataclass
class CallLog:
    """What a function logs in one call, as plain data."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra.setdefault(str(column), []).extend(as_plain_data(list(values)))


class Keywords:
    """Makes the keyword arguments that one function takes."""

    def __init__(self, fn: Callable[..., Any], name: str, columns: Collection[str]) -> None:
        self._ours = [word for word in _UNLESS_TAKEN if word not in columns and not _has_own(fn, word)]
        available = list(dict.fromkeys([*_FOR_EACH_EPISODE, *columns, *self._ours]))
        self._names = accepted_keywords(fn, available, f"The reward {name}")

    def __call__(self, episodes: Sequence["Episode"], state: TrainerState, log: CallLog) -> dict[str, Any]:
        ours = {"step": state.step, "trainer_state": state, "log_metric": log.log_metric, "log_extra": log.log_extra}
        ours["source"] = [episode.source for episode in episodes]
        return {
            name: ours[name] if name in self._ours else [_value(episode, name) for episode in episodes]
            for name in self._names
        }


def as_plain_data(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


def _has_own(fn: Callable[..., Any], keyword: str) -> bool:
    """Whether the function has its own value for the keyword, such as a `step=0.5` that is not the run's step."""
    if isinstance(fn, functools.partial) and keyword in fn.keywords:
        return True
    parameter = inspect.signature(fn).parameters.get(keyword)
    return parameter is not None and all(parameter.default is not blank for blank in (parameter.empty, None, 0))


def _value(episode: "Episode", keyword: str) -> Any:
    """One episode's value. It is a copy, as a group's episodes have one row, and a function may change what it gets."""
    if keyword == "prompts":
        return copy.deepcopy(episode.prompt)
    if keyword == "completions":
        if isinstance(episode.prompt, str):
            return episode.completion
        return copy.deepcopy(episode.scored_turns) or [{"role": "assistant", "content": episode.completion}]
    if keyword == "environments" and episode.environment is not None:
        return episode.environment
    if keyword == "completion_ids":
        return list(episode.completion_ids)
    return copy.deepcopy(episode.columns.get(keyword))

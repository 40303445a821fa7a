"""Accounts for every column of a source: in the tokens, with the rewards, or unused."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrlhf import config, verifiers
from jaxrlhf.config.sources import Task
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.layouts import Row
from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import Tally
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.user_code import function_name


class ColumnUse(NamedTuple):
    """The columns' names by their use. One that only some rows put into the tokens is listed twice, with row counts."""

    tokens: list[str]
    rewards: list[str]
    unused: list[str]
    unused_text: list[str]  # Those of `unused` that hold text.

    def __str__(self) -> str:
        groups = {"in the tokens": self.tokens, "only for rewards": self.rewards, "unused": self.unused}
        return "Columns " + "; ".join(f"{use}: {', '.join(names)}" for use, names in groups.items() if names) + "."


def uses_of_columns(row: Row, parts: Collection[str]) -> dict[str, str]:
    """Each column's use, for `Tally.keep`, in a stage whose tokens are made of these parts of a row."""

    def use(name: str, part: str | None) -> str:
        if part in parts:
            return "tokens"
        if name not in row.columns:
            return "withheld"
        return "text" if _holds_text(row.columns[name]) else "values"

    return {name: use(name, part) for name, part in row.parts.items()}


def _holds_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_text, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return isinstance(value, str) and value.strip().lower() not in ("", "true", "false")


def account(tally: Tally, rewards: Sequence[config.Reward] = (), for_the_loss: Collection[str] = ()) -> ColumnUse:
    found = ColumnUse([], [], [], [])
    for name, uses in tally.columns.items():
        used = uses.get("tokens", 0)
        others = sum(uses.values()) - used
        if used:
            found.tokens.append(f"`{name}` ({used:,} rows)" if others else f"`{name}`")
        label = f"`{name}` ({others:,} rows)" if used else f"`{name}`"
        is_offered = "withheld" not in uses and any(_reads(reward, name) for reward in rewards)
        if others and (is_offered or normal_key(name) in map(normal_key, for_the_loss)):
            found.rewards.append(label)
        elif others:
            found.unused.append(label)
            if "text" in uses or "withheld" in uses:
                found.unused_text.append(label)
    return found


def _reads(reward: config.Reward, column: str) -> bool:
    names = {column, normal_key(column)}
    if isinstance(reward, config.SimilarityReward):
        return bool(names & {"good_answers", "bad_answers"})
    if isinstance(reward, config.JudgeReward):
        return bool(names & set(reward.columns))
    if not isinstance(reward, config.RewardFunction):
        return isinstance(reward, config.RemoteReward)
    if isinstance(reward.fn, verifiers.FinalAnswer):
        return bool(names & set(reward.fn.candidate_columns))
    parameters = inspect.signature(reward.fn).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD or parameter.name in names for parameter in parameters)


def require_reward_columns(tasks: Sequence[Task], datasets: Sequence[Dataset]) -> None:
    """Finds a source that lacks a column that one of its rewards needs, though the reward's other sources have it."""
    sources = list(zip(tasks, datasets, strict=False))  # Pretraining rows have no task.
    for task, dataset in sources:
        for reward in task.rewards:
            offered = [name for other, rows in sources if _has(other, reward) for name in rows.column_names]
            verifier = getattr(reward, "fn", None)
            for column in _needed(reward, offered):
                if column not in dataset.column_names:
                    _report_missing(task.source, dataset, reward, column, may_pass=column in offered)
                elif isinstance(verifier, verifiers.FinalAnswer):
                    verifier.require_readable(dataset.column(column), f"{task.source.title}, column {column!r}")


def _has(task: Task, reward: config.Reward) -> bool:
    return any(dataclasses.replace(own, weight=reward.weight) == reward for own in task.rewards)


def _needed(reward: config.Reward, offered: Collection[str]) -> list[str]:
    """The columns that the reward needs. One that none of its sources has is left for the scorers to refuse."""
    if isinstance(reward, config.JudgeReward):
        return [column for column in reward.columns if column in offered]
    if not isinstance(reward, config.RewardFunction):
        return []
    if isinstance(reward.fn, verifiers.FinalAnswer):
        return [next((name for name in reward.fn.candidate_columns if name in offered), reward.fn.column)]
    parameters = inspect.signature(reward.fn).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.name in offered]


def _report_missing(
    source: config.Source, dataset: Dataset, reward: config.Reward, column: str, may_pass: bool
) -> None:
    """As in TRL, a reward of the stage may be meant to pass over the rows that lack its column."""
    name = reward.name or (function_name(reward.fn) if isinstance(reward, config.RewardFunction) else "judge")
    facts = (
        f"The reward {name} reads the column {column!r}, which {source.title} does not have. Beside the prompt it "
        f"has {', '.join(dataset.column_names) or 'none'}. If the column has another name, rename it with `map_fn`."
    )
    if source.rewards is not None or not may_pass:
        raise UserError(facts)
    logger.warning(f"{facts} If the reward is not meant for this source, give the source its own `rewards`.")

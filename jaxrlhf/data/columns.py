"""Accounts for every column of a source: in the tokens, with the rewards, or unused."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrlhf import config, verifiers
from jaxrlhf.data.layouts import Row
from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import Tally


class ColumnUse(NamedTuple):
    """A column that only some rows put into the tokens is in two of these, each time with its number of rows."""

    tokens: list[str]
    rewards: list[str]
    unused: list[str]
    unused_text: list[str]  # Those of `unused` that hold text.

    def __str__(self) -> str:
        groups = {"in the tokens": self.tokens, "only for rewards": self.rewards, "unused": self.unused}
        return "Columns " + "; ".join(f"{use}: {', '.join(names)}" for use, names in groups.items() if names) + "."


def uses_of_columns(row: Row, parts: Collection[str]) -> dict[str, str]:
    """For `Tally.keep`, in a stage whose tokens are made of these parts of a row."""

    def use(name: str, part: str | None) -> str:
        if part in parts:
            return "tokens"
        return "withheld" if name not in row.columns else "text" if _holds_text(row.columns[name]) else "values"

    return {name: use(name, part) for name, part in row.parts.items()}


def _holds_text(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_text, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and value.strip().lower() not in ("", "true", "false")


def account(tally: Tally, rewards: Sequence[config.Reward] = (), for_the_loss: Collection[str] = ()) -> ColumnUse:
    found = ColumnUse([], [], [], [])
    for name, uses in tally.columns.items():
        used, others = uses.get("tokens", 0), sum(uses.values()) - uses.get("tokens", 0)
        if used:
            found.tokens.append(f"`{name}` ({used:,} rows)" if others else f"`{name}`")
        label = f"`{name}` ({others:,} rows)" if used else f"`{name}`"
        is_offered = "withheld" not in uses and any(_reads(reward, name) for reward in rewards)
        if others and (is_offered or normal_key(name) in map(normal_key, for_the_loss)):
            found.rewards.append(label)
        elif others:
            found.unused.append(label)
            found.unused_text.extend([label] if uses.keys() & {"text", "withheld"} else [])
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

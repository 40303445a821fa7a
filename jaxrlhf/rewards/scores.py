"""Checks the scores that functions and services give, and writes them into episodes."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, TypedDict

from jaxrlhf.data.episode import Episode, from_sources
from jaxrlhf.errors import UserError
from jaxrlhf.rewards.keywords import CallLog, as_plain_data

SKIPPED: Final = "skipped"  # In place of a score, where the reward has failed. None is the reward's own "no score".
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0


class Detailed(TypedDict):
    value: float | None
    parts: dict[str, float | None]
    extra: dict[str, Any]


Score = float | None | Literal["skipped"] | Detailed  # Hosts exchange these as JSON.


class CallFailed(Exception):
    """Its message goes on from "The reward NAME"."""

    def __init__(self, what: str, *, is_timeout: bool = False) -> None:
        super().__init__(what)
        self.is_timeout = is_timeout

    @classmethod
    def by_timeout(cls, seconds: float, place: str) -> "CallFailed":
        what = f"did not answer within {seconds:g} s (RewardFunction.timeout)"
        if place:
            what += f", and was at {place}"
        return cls(what, is_timeout=True)


def pause_before(retry: int) -> float:
    """The seconds to wait before a retry. Retries are counted from 1."""
    return min(_FIRST_PAUSE * 2 ** min(retry - 1, 16), _LONGEST_PAUSE)


def checked_scores(result: Any, episodes: Sequence[Episode], name: str, log: CallLog | None = None) -> list[Score]:
    """Reads a result that has a number or a dict for each episode, or is a dict of lists. None and NaN are no score."""
    log = log or CallLog()
    if isinstance(result, Mapping) and result:
        columns = [_one_for_each(column, episodes, f"{name}'s {key!r}") for key, column in result.items()]
        result = [dict(zip(result, row, strict=True)) for row in zip(*columns, strict=True)]
    values = _one_for_each(result, episodes, name)
    extra = {key: _one_for_each(items, episodes, f"{name}'s log_extra({key!r})") for key, items in log.extra.items()}
    metrics = {key: sum(logged) / len(logged) for key, logged in log.metrics.items()}
    scores: list[Score] = []
    for index, (value, episode) in enumerate(zip(values, episodes, strict=True)):
        if isinstance(value, Mapping):
            found = _from_parts(value, episode, name)
        else:
            found = _plain(_number(value, episode, name))
        found["parts"] |= metrics
        found["extra"] |= {key: items[index] for key, items in extra.items()}
        scores.append(found if found["parts"] or found["extra"] else found["value"])
    return scores


def write_score(episode: Episode, name: str, score: Score) -> None:
    found = in_detail(score)
    named = {name: found["value"]} | {f"{name}/{part}": value for part, value in found["parts"].items()}
    episode.rewards |= {key: math.nan if value is None else value for key, value in named.items()}
    episode.extra |= {f"{name}/{key}": value for key, value in found["extra"].items()}


def in_detail(score: Score) -> Detailed:
    if isinstance(score, dict):
        return score
    return _plain(None if isinstance(score, str) else score)


def _plain(value: float | None) -> Detailed:
    return {"value": value, "parts": {}, "extra": {}}


def _from_parts(given: Mapping[Any, Any], episode: Episode, name: str) -> Detailed:
    """The part named `score` or `reward` is the value, and the rest may be anything. Otherwise the parts are summed."""
    whole = next((key for key in ("score", "reward") if key in given), None)
    if whole is None:
        parts = {str(key): _number(value, episode, f"{name}/{key}") for key, value in given.items()}
        known = [value for value in parts.values() if value is not None]
        return {"value": sum(known) if known else None, "parts": parts, "extra": {}}
    rest = {str(key): as_plain_data(value) for key, value in given.items() if key != whole}
    parts = {key: _number(value, episode, f"{name}/{key}") for key, value in rest.items() if _is_number(value)}
    extra = {key: value for key, value in rest.items() if key not in parts and value is not None}
    return {"value": _number(given[whole], episode, name), "parts": parts, "extra": extra}


def _one_for_each(result: Any, episodes: Sequence[Episode], name: str) -> Sequence[Any]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(episodes):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(result).__name__}"
        wanted = f"a list of {len(episodes)} scores, one per sample{from_sources(episodes)}"
        raise UserError(f"The reward {name} must give {wanted}, not {found}.")
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not abs(value) > sys.float_info.max


def _number(value: Any, episode: Episode, name: str) -> float | None:
    number = value.item() if getattr(value, "shape", None) == () else value
    if number is not None and not _is_number(number):
        raise UserError(f"The reward {name} gave {_brief(value)}, not a finite number or None, for {episode}.")
    return None if number is None or math.isnan(number) else float(number)


def _brief(value: Any) -> str:
    return "a huge integer" if isinstance(value, int) else f"{value!r:.200}"  # Python refuses to print such a one.

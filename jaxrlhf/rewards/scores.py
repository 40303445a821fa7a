"""What functions and services give, and how they are tried again."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Final, Literal

from jaxrlhf.errors import UserError
from jaxrlhf.rewards.samples import Sample

SKIPPED: Final = "skipped"  # In place of a score, where the reward has failed. None is the reward's own "no score".
Score = float | None | Literal["skipped"]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


def pause_before(retry: int) -> float:
    """Seconds, for retries counted from 1."""
    return min(_FIRST_PAUSE * 2 ** min(retry - 1, 16), _LONGEST_PAUSE)


def checked_scores(result: Any, samples: Sequence[Sample], name: str) -> list[Score]:
    """One float for each sample. None and NaN both mean that the sample has no score."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(samples):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(result).__name__}"
        raise UserError(f"The reward {name} must give a list of {len(samples)} scores, one a sample, not {found}.")
    scores: list[Score] = []
    for value, sample in zip(values, samples, strict=True):
        number = value.item() if getattr(value, "shape", None) == () else value
        if number is not None and (not isinstance(number, int | float) or abs(number) > sys.float_info.max):
            raise UserError(f"The reward {name} gave {_brief(value)}, not a finite number or None, for {sample}.")
        scores.append(None if number is None or math.isnan(number) else float(number))
    return scores


def _brief(value: Any) -> str:
    return "a huge integer" if isinstance(value, int) else f"{value!r:.200}"  # Python refuses to print such a one.

"""Each source's share of a step, from weights that may be functions of the step."""

import math
from collections.abc import Sequence, Sized
from typing import SupportsFloat

import numpy as np

from jaxrlhf.config import Online, Source
from jaxrlhf.errors import UserError
from jaxrlhf.user_code import accepted_keywords, exception_in_words

_MOST_STEPS_ASKED = 1000


def shares_at(sources: Sequence[Source], datasets: Sequence[Sized], step: int) -> list[float]:
    """Each source's share of this step. They add up to 1. A source has none if all its rows are held out."""
    weights = [_weight(source, step) if len(rows) else 0.0 for source, rows in zip(sources, datasets, strict=True)]
    total = sum(weights)
    if not total:
        titles = ", ".join(source.title for source in sources)
        raise UserError(f"At step {step}, every source has weight 0 ({titles}). At least one must have more.")
    return [weight / total for weight in weights]


def mean_shares(sources: Sequence[Source], datasets: Sequence[Sized], steps: int) -> list[float]:
    """Each source's mean share over a run. For a long run, it is the mean over evenly spaced steps."""
    asked = range(1, steps + 1, math.ceil(steps / _MOST_STEPS_ASKED))
    return np.mean([shares_at(sources, datasets, step) for step in asked], axis=0).tolist()


def steps_of(stage: Online, datasets: Sequence[Sized]) -> int:
    if stage.steps or not stage.epochs:
        return stage.total_steps
    return math.ceil(stage.epochs * sum(map(len, datasets)) / stage.rollout.prompts_per_step)


def _weight(source: Source, step: int) -> float:
    if not callable(source.weight):
        return source.weight
    title = f"The weight function of {source.title}"
    keywords = dict.fromkeys(accepted_keywords(source.weight, ["step"], title), step)
    try:
        value = source.weight(**keywords)
    except Exception as error:
        raise UserError(f"{title} failed at step {step}: {exception_in_words(error)}") from error
    is_number = isinstance(value, SupportsFloat) and np.isrealobj(value) and np.ndim(value) == 0
    if not (is_number and 0 <= value < math.inf):
        raise UserError(f"{title} gave {value!r:.100} at step {step}. It must give a finite number, 0 or more.")
    return float(value)

"""A run in a few figures: how its main metrics have moved, and where its time went."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrlhf.tracking.history import History
from jaxrlhf.tracking.report.curves import ACCURACY, KL, LENGTH, LOSS, REWARD, TEACHER_KL, Metric, of_each_source

_MOST_STEPS_AVERAGED = 20


class Estimate(NamedTuple):
    value: float
    error: float = np.nan


class Change(NamedTuple):
    title: str
    before: Estimate | None
    after: Estimate
    basis: str


class Phase(NamedTuple):
    name: str
    seconds: float
    share: float


def headline(history: History) -> list[Change]:
    by_source = of_each_source([history], REWARD)
    metrics = [REWARD]
    if len(by_source) > 1:
        metrics += by_source
    metrics += [TEACHER_KL, KL, LENGTH, LOSS, ACCURACY]
    changes = (_change(history, metric) for metric in metrics)
    return [change for change in changes if change]


def side_by_side(histories: Sequence[History]) -> dict[str, list[Change | None]]:
    """For each main metric that some run has, its change in every run."""
    by_title = [{change.title: change for change in headline(history)} for history in histories]
    return {title: [own.get(title) for own in by_title] for changes in by_title for title in changes}


def _change(history: History, metric: Metric) -> Change | None:
    """How a metric has moved: on held-out data once there are two evaluations, and until then in training."""
    rows = history.held_out(metric.held_out) if metric.held_out else np.empty((0, 3))
    if len(rows) > 1:
        basis = f"{history.evaluated_on}, step {rows[0, 0]:,.0f} → {rows[-1, 0]:,.0f}"
        return Change(metric.title, Estimate(*rows[0, 1:]), Estimate(*rows[-1, 1:]), basis)
    values = history.column(metric.training)
    values = values[~np.isnan(values)]
    if len(values) == 0:
        return None
    if len(values) == 1:
        return Change(metric.title, None, Estimate(values[0]), "training, one step")
    count = int(np.clip(len(values) // 10, 1, _MOST_STEPS_AVERAGED))
    basis = "training, first → last " + (f"{count} steps" if count > 1 else "step")
    return Change(metric.title, Estimate(values[:count].mean()), Estimate(values[-count:].mean()), basis)


def time_by_phase(history: History) -> list[Phase]:
    seconds = {name: float(np.nansum(history.column(f"time/{name}"))) for name in history.names_under("time/")}
    in_steps = seconds.pop("step", 0.0)
    evaluating = seconds.pop("eval", 0.0) + seconds.pop("initial", 0.0)  # It is no part of a step.
    seconds |= {"other": in_steps - sum(seconds.values()), "evaluation": evaluating}
    seconds = {name: spent for name, spent in seconds.items() if spent > 0}
    return [Phase(name, spent, spent / sum(seconds.values())) for name, spent in seconds.items()]

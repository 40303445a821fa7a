"""Which charts the report has, and the points in each. It draws nothing."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrlhf.tracking.history import History
from jaxrlhf.tracking.names import REWARD_STATISTICS, evaluated_sources, of_source
from jaxrlhf.tracking.report.sources import UNSCORED_SHARE

MOST_POINTS = 100
MOST_EVALUATIONS = 30


class Metric(NamedTuple):
    title: str
    unit: str
    training: str
    held_out: str | None = None  # Its name under `initial/` and `eval/`.


REWARD = Metric("Reward", "before clipping and KL", "reward/mean", "reward")
KL = Metric("KL from the reference", "nats per completion", "kl/mean", "kl")
LENGTH = Metric("Completion length", "tokens", "completion/length", "length")
TEACHER_KL = Metric("KL to the teacher", "nats per token", "teacher/kl", "teacher/kl")
LOSS = Metric("Loss", "", "loss", "loss")
ACCURACY = Metric("Accuracy", "share judged right", "accuracy", "accuracy")
UNSCORED = Metric("Unscored episodes", "share", UNSCORED_SHARE)
_DETAILS = (
    Metric("Reward of chosen responses", "", "chosen_reward", "chosen_reward"),
    Metric("Reward of rejected responses", "", "rejected_reward", "rejected_reward"),
    Metric("Gradient norm", "before clipping", "grad_norm"),
    Metric("Learning rate", "", "learning_rate"),
    Metric("Actor's gradient norm", "before clipping", "actor/grad_norm"),
    Metric("Actor's learning rate", "", "actor/learning_rate"),
    Metric("Clip fraction", "share of tokens", "actor/clip_fraction"),
    Metric("Sampler's gap to the trainer", "nats per token", "sampler/logprob_gap"),
    Metric("Experts' load imbalance", "busiest over mean", "moe/load_imbalance"),
    Metric("Routing mismatch", "share of choices", "moe/routing_mismatch"),
    Metric("Critic's gradient norm", "before clipping", "critic/grad_norm"),
    Metric("Actor loss", "", "actor/loss"),
    Metric("Critic loss", "", "critic/loss"),
    Metric("Pretraining loss", "nats per token", "pretrain/loss"),
    Metric("Entropy", "nats per token", "actor/entropy"),
    Metric("Explained variance", "of returns, by the critic", "critic/explained_variance"),
    Metric("Turns", "in an episode", "episode/turns", "turns"),
    Metric("Tool errors", "in an episode", "tools/errors"),
    Metric("Finished completions", "share not cut off", "completion/finished"),
    Metric("Groups without signal", "share", "groups/no_signal"),
    Metric("Resting prompts", "solved, and left out", "curriculum/resting"),
)


class Curve(NamedTuple):
    """One run's part of a chart."""

    training: np.ndarray  # [points, 4]: x, y, and the lowest and highest y that the point stands for. NaN is a gap.
    held_out: np.ndarray  # [evaluations, 4]: x, y and their standard errors.

    @property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.training[:, 1]).all()) and not len(self.held_out)


class Chart(NamedTuple):
    title: str
    unit: str
    curves: list[Curve]  # One for each run, in order.
    by_step: bool = True


def charts_of(histories: Sequence[History], own_names: Sequence[str] = ()) -> list[Chart]:
    """The charts for which some run has data. `own_names` are metrics of a user's, each of which gets one."""

    def by_step(metric: Metric) -> Chart:
        return Chart(metric.title, metric.unit, [_by_step(history, metric) for history in histories])

    against_kl = Chart("Reward against KL", "both from the same step", list(map(_against_kl, histories)), False)
    others = of_each_source(histories, REWARD)
    others += [TEACHER_KL, LENGTH, LOSS, ACCURACY, *_reward_parts(histories), *_passes(histories), UNSCORED]
    others += of_each_source(histories, UNSCORED, TEACHER_KL, LENGTH, LOSS)
    others += _DETAILS
    others += _uncharted(own_names, [REWARD, KL, *others])
    charts = [by_step(REWARD), by_step(KL), against_kl, *map(by_step, others)]
    return [chart for chart in charts if not all(curve.is_empty for curve in chart.curves)]


def _uncharted(names: Sequence[str], charted: Sequence[Metric]) -> tuple[Metric, ...]:
    known = {"step", "skipped_updates", *(metric.training for metric in charted)}
    known |= {f"eval/{metric.held_out}" for metric in charted}
    shown = [name for name in dict.fromkeys(names) if name not in known and not name.startswith(("time/", "perf/"))]
    return tuple(Metric(name, "", name) for name in shown)


def _reward_parts(histories: Sequence[History]) -> list[Metric]:
    """A metric for each reward of the runs that have several. A lone reward would only repeat the total's chart."""
    names: list[str] = []
    for history in histories:
        own = [name for name in history.names_under("reward/") if name not in REWARD_STATISTICS]
        if len(own) > 1:
            names += own
    shown = dict.fromkeys(names)
    return [Metric(f"Reward: {name}", "before its weight", f"reward/{name}", f"reward/{name}") for name in shown]


def _passes(histories: Sequence[History]) -> list[Metric]:
    names = dict.fromkeys(name for history in histories for name in history.names_under("initial/"))
    basis = " or ".join(dict.fromkeys(history.evaluated_on for history in histories))
    return [Metric(name, basis, "", name) for name in names if re.fullmatch(r"pass@[0-9]+", name)]


def of_each_source(histories: Sequence[History], *metrics: Metric) -> list[Metric]:
    """Each metric for each source's label. A label's training and held-out sources are shown together."""
    labels = [name.partition("/")[0] for history in histories for name in history.names_under("source/")]
    labels += [label for history in histories for label in evaluated_sources(history.names_under("initial/"))]
    found = []
    for metric in metrics:
        for label in dict.fromkeys(labels):
            title = f"{metric.title} on {label}"
            found.append(Metric(title, metric.unit, of_source(label, metric.training), f"{label}/{metric.held_out}"))
    return found


def _by_step(history: History, metric: Metric) -> Curve:
    evaluations = history.held_out(metric.held_out) if metric.held_out else np.empty((0, 3))
    steps, values, errors = evaluations.T
    held_out = np.column_stack([steps, values, np.full_like(steps, np.nan), errors])
    return Curve(_averaged(history.steps, history.column(metric.training)), _thinned(held_out))


def _against_kl(history: History) -> Curve:
    kl = history.held_out("kl")
    reward = history.held_out("reward")
    steps = np.intersect1d(kl[:, 0], reward[:, 0])
    kl = kl[np.isin(kl[:, 0], steps)]
    reward = reward[np.isin(reward[:, 0], steps)]
    held_out = np.column_stack([kl[:, 1], reward[:, 1], kl[:, 2], reward[:, 2]])
    training = _averaged(history.column(KL.training), history.column(REWARD.training))
    return Curve(training, _thinned(held_out))


def _averaged(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Means over consecutive steps, each with its range, so that a spike of a single step still shows."""
    if not len(x):
        return np.empty((0, 4))
    starts = np.linspace(0, len(x), min(MOST_POINTS, len(x)), endpoint=False).astype(int)
    known = np.isfinite(x) & np.isfinite(y)
    counts = np.add.reduceat(known.astype(float), starts)
    counts[counts == 0] = np.nan
    means = [np.add.reduceat(np.where(known, values, 0), starts) / counts for values in (x, y)]
    y = np.where(known, y, np.nan)
    return np.column_stack([*means, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)])


def _thinned(rows: np.ndarray) -> np.ndarray:
    """Evaluations are picked, never averaged, so that each keeps its standard error. The first and last stay."""
    return rows[np.linspace(0, len(rows) - 1, min(MOST_EVALUATIONS, len(rows))).round().astype(int)]

"""For each source, the samples of one step that show what its rewards favour."""

import functools
import itertools
from typing import NamedTuple

from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.comparison import Line, lines_by_source
from jaxrlhf.tracking.history import History
from jaxrlhf.tracking.names import of_source

_STEPS_SEARCHED = 3  # The newest may still be being written.
_MOST_OF_A_GROUP = 8
_EXTREMES = 2


class Favoured(NamedTuple):
    step: int
    source: str  # Empty if the run has only one.
    group: list[Line]  # The one whose rewards lie furthest apart, from the highest down. Empty without groups.
    group_size: int
    extremes: list[tuple[Line, Line]]  # The step's highest rewards, each beside one of its lowest.
    other: Line | None  # One that is unscored, or the step's only one.


def favoured(run: RunFolder, history: History) -> list[Favoured]:
    """Samples from the latest step that drew from each source. Their rewards need not be on one scale."""
    read = functools.cache(lambda step: lines_by_source(run.read_samples("rollouts", step)))
    recent = range(history.last_step, max(history.last_step - _STEPS_SEARCHED, 0), -1)
    labels = history.sources or sorted({label for step in recent for label in read(step)})
    found = []
    for label in labels:
        drawn = history.steps[history.column(of_source(label, "episodes")) > 0]
        steps = drawn[::-1][:_STEPS_SEARCHED].astype(int).tolist() or recent
        step = next((step for step in steps if label in read(step)), None)
        if not step:
            continue
        lines = read(step)[label]
        # A stage without rewards, such as distillation, has nothing to favour.
        if "reward/unscored" in history.columns or any(line["reward"] is not None for line in lines):
            found.append(_favoured(step, label if len(labels) > 1 else "", lines))
    return sorted(found, key=lambda each: each.source)


def _favoured(step: int, source: str, lines: list[Line]) -> Favoured:
    scored = [line for line in lines if line["reward"] is not None]
    unscored = next((line for line in lines if line["reward"] is None), None)
    if len(scored) < 2:
        return Favoured(step, source, [], 0, [], unscored or scored[0])
    by_group = itertools.groupby(scored, lambda line: (line.get("group"), line["prompt"]))
    groups = [_ranked(list(group)) for _, group in by_group]
    group = max(groups, key=lambda lines: (lines[0]["reward"] - lines[-1]["reward"], len(lines)))
    half = _MOST_OF_A_GROUP // 2
    shown = group if len(group) <= _MOST_OF_A_GROUP else group[:half] + group[-half:]
    ranked = _ranked(scored)
    highest = ranked[: min(_EXTREMES, len(ranked) // 2)]
    extremes = list(zip(highest, reversed(ranked), strict=False))
    if len(shown) == len(scored):  # They would only repeat the group.
        extremes = []
    return Favoured(step, source, shown if len(group) > 1 else [], len(group), extremes, unscored)


def _ranked(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line["reward"])

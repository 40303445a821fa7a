"""The samples of one step that show what the rewards favour."""

import itertools
from typing import NamedTuple

from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.comparison import Line, lines_by_source

_STEPS_SEARCHED = 3  # The newest may still be being written.
_MOST_OF_A_GROUP, _EXTREMES = 8, 2


class Favoured(NamedTuple):
    step: int
    source: str  # Empty if the step has only one.
    group: list[Line]  # The one whose rewards lie furthest apart, from the highest down. Empty without groups.
    group_size: int
    extremes: list[tuple[Line, Line]]  # The step's highest rewards, each beside one of its lowest.


def favoured(run: RunFolder, last_step: int) -> list[Favoured]:
    """For each source, as the rewards of two need not be on one scale."""
    for step in range(last_step, max(last_step - _STEPS_SEARCHED, 0), -1):
        scored = [line for line in run.read_samples("rollouts", step) if line.get("reward") is not None]
        by_source = lines_by_source(scored)
        if len(scored) > 1:
            return [
                _favoured(step, source if len(by_source) > 1 else "", lines)
                for source, lines in sorted(by_source.items())
                if len(lines) > 1
            ]
    return []


def _favoured(step: int, source: str, scored: list[Line]) -> Favoured:
    groups = [_ranked(list(lines)) for _, lines in itertools.groupby(scored, lambda line: line["prompt"])]
    group = max(groups, key=lambda lines: (lines[0]["reward"] - lines[-1]["reward"], len(lines)))
    half, ranked = _MOST_OF_A_GROUP // 2, _ranked(scored)
    shown = group if len(group) <= _MOST_OF_A_GROUP else group[:half] + group[-half:]
    extremes = list(zip(ranked[: min(_EXTREMES, len(ranked) // 2)], reversed(ranked), strict=False))
    return Favoured(step, source, shown if len(group) > 1 else [], len(group), extremes)


def _ranked(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line["reward"])

"""The samples of one step that show what the rewards favour."""

import itertools
from typing import NamedTuple

from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.comparison import Line

_STEPS_SEARCHED = 3  # The newest may still be being written.
_MOST_OF_A_GROUP, _EXTREMES = 8, 2


class Favoured(NamedTuple):
    step: int
    group: list[Line]  # The one whose rewards lie furthest apart, from the highest down. Empty without groups.
    group_size: int
    extremes: list[tuple[Line, Line]]  # The step's highest rewards, each beside one of its lowest.


def favoured(run: RunFolder, last_step: int) -> Favoured | None:
    for step in range(last_step, max(last_step - _STEPS_SEARCHED, 0), -1):
        scored = [line for line in run.read_samples("rollouts", step) if line.get("reward") is not None]
        if len(scored) > 1:
            groups = [_ranked(list(lines)) for _, lines in itertools.groupby(scored, lambda line: line["prompt"])]
            group = max(groups, key=lambda lines: (lines[0]["reward"] - lines[-1]["reward"], len(lines)))
            half, ranked = _MOST_OF_A_GROUP // 2, _ranked(scored)
            shown = group if len(group) <= _MOST_OF_A_GROUP else group[:half] + group[-half:]
            extremes = list(zip(ranked[: min(_EXTREMES, len(ranked) // 2)], reversed(ranked), strict=False))
            return Favoured(step, shown if len(group) > 1 else [], len(group), extremes)
    return None


def _ranked(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line["reward"])

"""A run's metrics as columns, and the warnings that they gave."""

import dataclasses
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrlhf.storage.earlier_records import completed
from jaxrlhf.storage.run_folder import Bookmark, RunFolder
from jaxrlhf.tracking.warnings import Watch

_LINES_AT_A_TIME = 1000  # Parsed lines take ten times the memory of columns.
_RUNS_REMEMBERED = 8

Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class History:
    """Each column is [steps], with NaN where a step lacks the metric or its value was not finite."""

    columns: Columns = dataclasses.field(default_factory=lambda: {"step": np.empty(0)})
    warnings: tuple[tuple[int, str], ...] = ()

    @property
    def steps(self) -> np.ndarray:
        return self.columns["step"]

    @property
    def last_step(self) -> int:
        return int(self.steps.max(initial=0))

    def column(self, name: str) -> np.ndarray:
        return self.columns[name] if name in self.columns else np.full(len(self.steps), np.nan)

    def names_under(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.columns if name.startswith(prefix)]

    @property
    def sources(self) -> list[str]:
        """The labels of the sources that have training metrics of their own."""
        named = (name.partition("/") for name in self.names_under("source/"))
        return [label for label, _, name in named if name == "episodes"]

    @property
    def trained_on(self) -> float:
        """How many of the evaluated examples have a prompt that is trained on."""
        return float(self.held_out("trained_on")[:, 1].max(initial=0))

    @property
    def evaluated_on(self) -> str:
        return "evaluated on training prompts" if self.trained_on else "held out"

    def held_out(self, name: str) -> np.ndarray:
        """[evaluations, 3]: step, value and standard error. The evaluation before training is at step 0."""
        initial = np.column_stack(
            [0 * self.steps, self.column(f"initial/{name}"), self.column(f"initial/{name}_stderr")]
        )
        later = np.column_stack([self.steps, self.column(f"eval/{name}"), self.column(f"eval/{name}_stderr")])
        return np.concatenate([rows[~np.isnan(rows[:, 1])] for rows in (initial, later)])


@dataclasses.dataclass(frozen=True)
class _Reading:
    """What a run's metrics held up to a bookmark."""

    history: History = dataclasses.field(default_factory=History)
    watch: Watch = dataclasses.field(default_factory=Watch)
    mark: Bookmark = Bookmark()


# Parsing a long run takes seconds, and training asks for a report again and again. So only new lines are parsed.
_readings: dict[str, _Reading] = {}
_lock = threading.Lock()


def is_own_loop(record: dict[str, Any]) -> bool:
    """Whether the run is a user's own loop, whose metrics may have any names and mean anything."""
    return record["config"].get("type") == "Policy"


def planned_steps(record: dict[str, Any]) -> int | None:
    """The run's length. None for a user's own loop, and for a run of an earlier release that went by `epochs`."""
    return completed(record)["config"].get("steps")


def read_history(run: RunFolder) -> History:
    with _lock:
        earlier = _readings.pop(str(run.path), None)
        if earlier is None or not run.still_has(earlier.mark):
            earlier = _Reading()
        reading = _read_on(earlier, run)
        _readings[str(run.path)] = reading
        if len(_readings) > _RUNS_REMEMBERED:
            oldest = next(iter(_readings))
            del _readings[oldest]
    return reading.history


def _read_on(reading: _Reading, run: RunFolder) -> _Reading:
    """The reading, with the lines that the run has logged since."""
    parts = [reading.history]
    warnings = list(reading.history.warnings)
    mark = reading.mark
    unread = run.metrics_after(mark)
    while marked := list(itertools.islice(unread, _LINES_AT_A_TIME)):
        lines = [line for line, _ in marked]
        mark = marked[-1][1]
        for line in lines:
            step = int(line["step"])
            warnings += [(step, message) for message in reading.watch.add(line)]
        parts.append(History({name: np.array([line.get(name) for line in lines], float) for name in _names(lines)}))
    names = _names(part.columns for part in parts)
    columns = {name: np.concatenate([part.column(name) for part in parts]) for name in names}
    return _Reading(History(columns, tuple(warnings)), reading.watch, mark)


def _names(tables: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(tables)))

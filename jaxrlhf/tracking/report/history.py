"""A run's metrics as columns, and the warnings that they gave."""

import dataclasses
import itertools
import json
import threading
from collections.abc import Iterable

import numpy as np

from jaxrlhf.runtime.run_folder import RunFolder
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

    def held_out(self, name: str) -> np.ndarray:
        """[evaluations, 3]: step, value and standard error. The evaluation before training is at step 0."""
        initial = np.column_stack(
            [0 * self.steps, self.column(f"initial/{name}"), self.column(f"initial/{name}_stderr")]
        )
        later = np.column_stack([self.steps, self.column(f"eval/{name}"), self.column(f"eval/{name}_stderr")])
        return np.concatenate([rows[~np.isnan(rows[:, 1])] for rows in (initial, later)])


@dataclasses.dataclass(frozen=True)
class _Bookmark:
    """How far a metrics file has been read, and what it held up to there."""

    history: History = dataclasses.field(default_factory=History)
    watch: Watch = dataclasses.field(default_factory=Watch)
    last_line: bytes = b""
    end: int = 0


# Parsing a long run takes seconds, and training asks for a report again and again. So only new lines are parsed.
_bookmarks: dict[str, _Bookmark] = {}
_lock = threading.Lock()


def read_history(run: RunFolder) -> History:
    path = run.path / "metrics.jsonl"
    if not path.exists():
        return History()
    with _lock, path.open("rb") as file:
        mark = _bookmarks.pop(str(path), _Bookmark())
        file.seek(mark.end - len(mark.last_line))
        if file.read(len(mark.last_line)) != mark.last_line:  # A step that is run again never takes the same time.
            mark = _Bookmark()
            file.seek(0)
        mark = _bookmarks[str(path)] = _read_on(mark, file)
        if len(_bookmarks) > _RUNS_REMEMBERED:
            del _bookmarks[next(iter(_bookmarks))]
    return mark.history


def _read_on(mark: _Bookmark, file: Iterable[bytes]) -> _Bookmark:
    parts, warnings = [mark.history], list(mark.history.warnings)
    last_line, end = mark.last_line, mark.end
    whole_lines = itertools.takewhile(lambda text: text.endswith(b"\n"), file)  # The last may be half written.
    while texts := list(itertools.islice(whole_lines, _LINES_AT_A_TIME)):
        lines = [json.loads(text) for text in texts]
        for line in lines:
            step = int(line["step"])
            warnings += [(step, message) for message in mark.watch.add(line)]
        parts.append(History({name: np.array([line.get(name) for line in lines], float) for name in _names(lines)}))
        last_line, end = texts[-1], end + sum(map(len, texts))
    columns = {name: np.concatenate([part.column(name) for part in parts]) for name in _names(p.columns for p in parts)}
    return _Bookmark(History(columns, tuple(warnings)), mark.watch, last_line, end)


def _names(tables: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(tables)))

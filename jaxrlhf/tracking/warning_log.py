"""A run's `warnings.jsonl`: what it has logged as a warning, and the error that has ended it."""

import dataclasses
import re
import time
from typing import Any

from jaxrlhf.errors import Interrupted
from jaxrlhf.log import unrecorded_warnings
from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import SECONDS_BETWEEN_UPLOADS, RunFolder
from jaxrlhf.tracking.failures import FailureGuard
from jaxrlhf.tracking.history import History, is_own_loop

_MOST_OF_A_KIND = 10  # Lines in a step. The last of them counts the rest.
_TRAINED_ON = (
    "{:,.0f} evaluated examples have a prompt that is trained on, so their scores do not show how the model does on "
    "new prompts."
)


class WarningLog:
    """Never raises: after a failure it warns once, and writes no more."""

    def __init__(self, folder: RunFolder, done: int) -> None:
        self._folder = folder
        self._guard = FailureGuard("Warning")
        self._unwritten: list[dict[str, Any]] = []
        self._written_at = 0.0
        self._last_step = done
        with self._guard.catching():
            known = {line["message"] for line in folder.read_warnings()}  # Each start says the same of the data.
            self._note(done, [message for message in _take() if message not in known])
        self._write()

    def add(self, step: int, *, durably: bool) -> None:
        """All that has been logged since the last call belongs to this step."""
        self._last_step = step
        self._note(step, _take())
        if durably or not self._folder.is_remote or time.monotonic() - self._written_at > SECONDS_BETWEEN_UPLOADS:
            self._write()

    def close(self, error: BaseException | None) -> None:
        step = self._last_step + 1 if error else self._last_step
        self._note(step, _take())
        if isinstance(error, Exception) and not isinstance(error, Interrupted):
            message = redact(f"An error has ended the run: {type(error).__name__}: {error}")
            self._unwritten.append({"step": step, "message": message, "count": 1, "is_error": True})
        self._write()

    def _note(self, step: int, messages: list[str]) -> None:
        by_kind: dict[str, list[dict[str, Any]]] = {}
        for message in messages:
            lines = by_kind.setdefault(_kind_of(message), [])
            if len(lines) < _MOST_OF_A_KIND:
                lines.append({"step": step, "message": message, "count": 1})
            else:
                lines[-1]["count"] += 1
        self._unwritten += [line for lines in by_kind.values() for line in lines]

    def _write(self) -> None:
        lines, self._unwritten = self._unwritten, []
        if lines and not self._guard.has_failed:
            with self._guard.catching():
                self._folder.add_warnings(lines)
            self._written_at = time.monotonic()


@dataclasses.dataclass
class RunWarning:
    """A warning, with those after it that differ only in their figures and examples."""

    step: int  # 0: before the first.
    message: str
    is_error: bool
    count: int = 0
    later: list[tuple[int, str]] = dataclasses.field(default_factory=list)


def warnings_of(run: RunFolder, record: dict[str, Any], history: History) -> list[RunWarning]:
    """A run's warnings, in the order in which they first came. An earlier release's are derived from its metrics."""
    lines = run.read_warnings()
    recorded = {(line["step"], _kind_of(line["message"])) for line in lines}
    derived = [] if is_own_loop(record) else list(history.warnings)
    if not run.warnings.exists() and history.trained_on:
        derived.append((0, _TRAINED_ON.format(history.trained_on)))
    lines += [{"step": step, "message": text} for step, text in derived if (step, _kind_of(text)) not in recorded]
    by_kind: dict[str, RunWarning] = {}
    for line in sorted(lines, key=lambda line: line["step"]):
        step = line["step"]
        message = line["message"]
        warning = by_kind.setdefault(_kind_of(message), RunWarning(step, message, line.get("is_error", False)))
        if warning.count:
            warning.later.append((step, message))
        warning.count += line.get("count", 1)
    return list(by_kind.values())


def _take() -> list[str]:
    return [unrecorded_warnings.popleft() for _ in range(len(unrecorded_warnings))]


def _kind_of(message: str) -> str:
    """What warnings of one kind share: the first sentence without its figures, and the source that they name."""
    opening = re.sub(r"(?<![\w./-])-?\d[\d.,]*", "", message.partition(". ")[0])
    return " ".join([opening, *re.findall(r"the sources? '[^']*'", message)])

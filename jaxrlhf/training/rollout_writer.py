"""Writes each step's samples while the next step runs."""

import concurrent.futures
import functools
from typing import Any

from jaxrlhf.runtime import hosts
from jaxrlhf.storage.run_folder import RunFolder, redact_samples
from jaxrlhf.threads import in_background

Lines = list[dict[str, Any]]


class RolloutWriter:
    """All hosts make the same calls. Samples stay here until they are in their file, so a checkpoint can take them."""

    def __init__(self, folder: RunFolder, keep: int | None, unwritten: dict[str, Lines]) -> None:
        self._folder = folder
        self._keep = keep
        self._unwritten = {int(step): lines for step, lines in unwritten.items()}
        self._writing: concurrent.futures.Future | None = None
        self._begun: list[int] = []

    def add(self, step: int, lines: Lines) -> None:
        if lines:
            self._unwritten[step] = lines

    def start(self) -> None:
        """Starts writing in the background. It first waits for the previous write, and raises its error."""
        self.wait()
        self._begun = list(self._unwritten)
        if self._begun and hosts.is_leader():
            self._writing = in_background(functools.partial(self._write, dict(self._unwritten)))

    def wait(self) -> None:
        if self._begun:
            begun, self._begun = self._begun, []
            hosts.on_leader(lambda: self._writing and self._writing.result())
            self._unwritten = {step: lines for step, lines in self._unwritten.items() if step not in begun}

    def unwritten(self) -> dict[str, Lines]:
        """Waits for the current write, and returns the samples that are not in a file. A failed write is not raised."""
        if self._begun and hosts.on_leader(lambda: self._writing and self._writing.exception() is None):
            self.wait()
        return {str(step): redact_samples(lines) for step, lines in self._unwritten.items()}

    def _write(self, steps: dict[int, Lines]) -> None:
        for step, lines in steps.items():
            self._folder.write_samples("rollouts", step, lines)
        if self._keep:
            self._folder.remove_rollouts(range(2, max(steps) + 1 - self._keep))

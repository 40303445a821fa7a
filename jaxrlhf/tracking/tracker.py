"""Sends each step to the run folder, the terminal, TensorBoard, Weights & Biases and the report."""

import collections
import concurrent.futures
import datetime
import math
import re
import statistics
import time
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import Interrupted
from jaxrlhf.log import logger
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.board import Board
from jaxrlhf.tracking.names import evaluated_sources
from jaxrlhf.tracking.progress import open_progress
from jaxrlhf.tracking.wandb_run import WandBRun
from jaxrlhf.tracking.warning_log import WarningLog
from jaxrlhf.tracking.warnings import Watch

_SHOWN = {"reward/mean": "reward", "kl/mean": "KL", "teacher/kl": "teacher KL", "loss": "loss", "accuracy": "accuracy"}
_SECONDS_BETWEEN_REPORTS = 60


class Tracker:
    """With `writes=False`, as on all hosts but the leader, it does nothing.

    `steps` is None for a user's own loop. Its metrics may mean anything, so they give no warnings.
    """

    def __init__(
        self, folder: RunFolder, done: int, steps: int | None, *, writes: bool, wandb: config.WandB | None = None
    ) -> None:
        self._folder = folder
        self._done = done
        self._steps = steps
        self._writes = writes
        self._wandb_options = wandb
        self._watch = Watch()
        self._wandb: WandBRun | None = None
        self._seconds: collections.deque[float] = collections.deque(maxlen=20)
        self._last_step_at = self._last_report_at = time.monotonic()
        self._reporter = concurrent.futures.ThreadPoolExecutor(1)

    def __enter__(self) -> "Tracker":
        if self._writes:
            for line in self._folder.read_metrics():
                self._watch.add(line)
            self._board = Board(self._folder, self._done + 1)
            if self._wandb_options:
                self._wandb = WandBRun(self._folder, self._done + 1, self._wandb_options)
            self._progress = open_progress(self._done, self._steps)
            self._warnings = WarningLog(self._folder, self._done)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._reporter.shutdown()
        if self._writes:
            self._progress.close()
            self._board.close()
            self._warnings.close(error)
            self._write_report()
        if self._wandb:
            self._wandb.close(failed=not isinstance(error, Interrupted | None))

    def add_step(self, line: dict[str, Any], *, durably: bool) -> None:
        if not self._writes:
            return
        self._folder.add_metrics(line, durably=durably)
        known = {name: value for name, value in line.items() if math.isfinite(value)}
        if self._steps:
            as_stored = {name: known.get(name) for name in line}  # With None for what is not finite.
            for warning in self._watch.add(as_stored):
                logger.warning(warning)
        step = known.pop("step")
        self._board.add(step, known, durably=durably)
        if self._wandb:
            self._wandb.add(step, known)
        self._warnings.add(step, durably=durably)
        self._show_progress(line)
        if time.monotonic() - self._last_report_at > _SECONDS_BETWEEN_REPORTS:
            self._last_report_at = time.monotonic()
            self._reporter.submit(self._write_report)

    def show_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        def with_error(name: str, prefix: str = "") -> str:
            error = metrics.get(f"{prefix}{name}_stderr", math.nan)
            text = f"{name} {metrics[prefix + name]:.3f}"
            return text if math.isnan(error) else f"{text} ± {error:.3f}"

        if not self._writes:
            return
        passes = [name for name in metrics if re.fullmatch(r"pass@[0-9]+", name)]
        if len(passes) > 2:
            passes = [passes[0], passes[-1]]
        names = ("reward", *passes, "teacher/kl", "kl", "length", "loss", "accuracy")
        shown = [name for name in names if name in metrics]
        if metrics.get("failed"):
            shown.append("failed")
        when = f"after step {step}" if step else "at the start"
        where = "Evaluated on training prompts" if "trained_on" in metrics else "Held out"
        logger.info(f"{where}, {when}: {', '.join(map(with_error, shown))}")
        labels = evaluated_sources(metrics)
        if len(labels) > 1:
            for label in labels:
                own = [with_error(name, f"{label}/") for name in shown if f"{label}/{name}" in metrics]
                logger.info(f"  {label}: {', '.join(own)}")

    def _show_progress(self, line: dict[str, Any]) -> None:
        step = line["step"]
        now = time.monotonic()
        self._seconds.append(now - self._last_step_at)
        self._last_step_at = now
        parts = [f"{label} {line[name]:.3f}" for name, label in _SHOWN.items() if name in line]
        if "time/step" in line:
            parts.append(f"{line['time/step']:.1f} s a step")
        if self._steps:
            # The lower median, so that the first step's compilation drops out of the estimate at once.
            left = round(statistics.median_low(self._seconds) * (self._steps - step))
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        else:
            parts += [f"{name} {value:.3f}" for name, value in line.items() if name.startswith("eval/")]
        self._progress.show(step, "  ".join(parts))

    def _write_report(self) -> None:
        try:
            from jaxrlhf.tracking.report import render_report  # Its plotting library is slow to import.

            self._folder.write(self._folder.path / "report.html", render_report([self._folder]))
        except Exception as error:  # A report's failure never ends a run.
            logger.warning(f"report.html was not updated: {type(error).__name__}: {error}")

"""The work of `status`. It writes nothing, and needs no JAX."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Sequence

import numpy as np
from rich.filesize import decimal

from jaxrlhf.errors import DamagedCheckpoint
from jaxrlhf.log import on_one_line
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder
from jaxrlhf.storage.run_folder import RunFolder, bytes_in, open_folder, reading_run
from jaxrlhf.tracking.history import History, planned_steps, read_history
from jaxrlhf.tracking.names import of_source
from jaxrlhf.tracking.warning_log import warnings_of

_MAIN_FIGURES = ("reward/mean", "kl/mean", "teacher/kl", "loss", "accuracy", "eval/reward", "eval/loss")
_OTHER_FIGURES = 3  # How many to show for a user's own loop that logs none of those.
_STEPS_TIMED = 20


@dataclasses.dataclass(frozen=True)
class Status:
    run: str
    stage: str
    state: str
    step: int
    steps: int | None
    figures: dict[str, float]
    seconds_left: float | None
    warnings: list[str]
    bytes: int


def runs_in(path: str) -> list[str]:
    """The runs directly inside a folder that is not one itself. Otherwise the path as it is."""
    folder = open_folder(path)
    if not folder.is_dir() or (folder / "config.json").exists():
        return [path]
    names = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and (entry / "models/actor").is_dir())
    return [os.path.join(path, name) for name in names] or [path]


def read_status(path: str) -> Status:
    run = RunFolder(path)
    record = run.require_record()
    with reading_run(run):
        is_running = run.is_in_use()
        history = read_history(run)
        warnings = warnings_of(run, record, history)
        steps = planned_steps(record)
        step = max(history.last_step, CheckpointFolder.latest_step(run.checkpoints))  # An own loop need not log.
        if is_running:
            state = "running"
        elif _is_finished(run, step, steps):
            state = "finished"
        elif any(warning.is_error for warning in warnings):
            state = "failed"
        else:
            state = "stopped"
        return Status(
            run=path,
            stage=record["config"]["type"],
            state=state,
            step=step,
            steps=steps,
            figures=_latest_figures(history),
            seconds_left=_seconds_for(steps - step, history) if steps and state != "finished" else None,
            warnings=[warning.message for warning in warnings],
            bytes=sum(map(bytes_in, run.path.iterdir())),  # One by one, as `checkpoints/` may be a link.
        )


def _is_finished(run: RunFolder, step: int, steps: int | None) -> bool:
    if run.export_mark().get("step") != step:
        return False
    if step >= (steps or 0):
        return True
    with contextlib.suppress(DamagedCheckpoint):
        ended = CheckpointFolder(run.checkpoints).restore_counters(step).get("ended_early")  # By a callback.
        return bool(ended and ended["of"] == steps)
    return False


def _latest_figures(history: History) -> dict[str, float]:
    known = {name: values[np.isfinite(values)] for name, values in history.columns.items()}
    latest = {name: float(values[-1]) for name, values in known.items() if len(values)}
    others = [name for name in latest if name != "step" and not name.startswith(("time/", "perf/"))]
    of_sources = [of_source(label, "reward/mean") for label in history.sources]
    shown = [name for name in (*_MAIN_FIGURES, *of_sources) if name in latest] or others[:_OTHER_FIGURES]
    return {name: latest[name] for name in shown}


def _seconds_for(steps: int, history: History) -> float | None:
    """The expected time of so many more steps. The lower median leaves out a first step's compilation."""
    seconds = history.column("time/step")
    recent = seconds[np.isfinite(seconds)][-_STEPS_TIMED:]
    if not len(recent):
        return None
    evaluating = np.nansum(history.column("time/eval")) / len(seconds)
    return float(steps * (np.quantile(recent, 0.5, method="lower") + evaluating))


def as_table(runs: Sequence[Status]) -> list[str]:
    if not runs:
        return []
    rows = [["RUN", "STAGE", "STATE", "STEP", "LEFT", "WARNINGS", "SIZE", "LATEST"], *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(run: Status) -> list[str]:
    step = f"{run.step}/{run.steps}" if run.steps else str(run.step)
    left = "-" if run.seconds_left is None else str(datetime.timedelta(seconds=round(run.seconds_left)))
    figures = "  ".join(f"{name} {value:.3g}" for name, value in run.figures.items())
    cells = [run.run, run.stage, run.state, step, left, str(len(run.warnings)), decimal(run.bytes), figures]
    return list(map(on_one_line, cells))

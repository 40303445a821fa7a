"""Sends each step to the run folder, the terminal and TensorBoard."""

import collections
import datetime
import math
import statistics
import time
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxrlhf.log import console, logger
from jaxrlhf.runtime.run_folder import RunFolder
from jaxrlhf.tracking.warnings import Watch

_SHOWN = {"reward/mean": "reward", "kl/mean": "KL", "loss": "loss", "accuracy": "accuracy"}


class Tracker:
    """With `writes=False`, as on all hosts but the leader, it does nothing."""

    def __init__(self, folder: RunFolder, done: int, steps: int, *, writes: bool) -> None:
        self._folder, self._done, self._steps, self._writes = folder, done, steps, writes
        self._watch = Watch()
        self._seconds: collections.deque[float] = collections.deque(maxlen=20)
        self._last_step_at = time.monotonic()
        self._board: Any = None
        columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not (writes and console.is_terminal))
        self._task = self._bar.add_task("compiling", total=steps, completed=done)

    def __enter__(self) -> "Tracker":
        if self._writes:
            for line in self._folder.read_metrics():
                self._watch.add(line)
            self._board = self._to_board(self._open_board)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._board:
            self._to_board(self._board.close)

    def add_samples(self, kind: str, step: int, samples: list[dict[str, Any]]) -> None:
        if self._writes:
            self._folder.write_samples(kind, step, samples)

    def add_step(self, line: dict[str, Any], *, durably: bool) -> None:
        if not self._writes:
            return
        self._folder.add_metrics(line, durably=durably)
        step = line["step"]
        known = {name: value for name, value in line.items() if math.isfinite(value)}
        for warning in self._watch.add(dict.fromkeys(line) | known):
            logger.warning(warning)
        if self._board:
            self._to_board(
                lambda: [self._board.add_scalar(name, known[name], step) for name in known if name != "step"]
            )
        now = time.monotonic()
        self._seconds.append(now - self._last_step_at)
        self._last_step_at = now
        # The lower median, so that the first step's compilation drops out of the estimate at once.
        left = datetime.timedelta(seconds=round(statistics.median_low(self._seconds) * (self._steps - step)))
        status = "  ".join([f"{label} {line[name]:.3f}" for name, label in _SHOWN.items() if name in line])
        status += f"  {line['time/step']:.1f} s a step  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            logger.info(f"step {step}/{self._steps}  {status}")

    def show_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        def with_error(name: str) -> str:
            error = metrics.get(f"{name}_stderr")
            return f"{name} {metrics[name]:.3f}" + ("" if error is None else f" ± {error:.3f}")

        if self._writes:
            shown = [name for name in ("reward", "kl", "length", "loss", "accuracy") if name in metrics]
            logger.info(
                f"Held out, {f'after step {step}' if step else 'at the start'}: {', '.join(map(with_error, shown))}"
            )

    def _open_board(self) -> Any:
        from tensorboardX import SummaryWriter

        return SummaryWriter(str(self._folder.path / "tensorboard"), purge_step=self._done + 1, flush_secs=10)

    def _to_board(self, action: Any) -> Any:
        """A tracker's failure never ends a run."""
        try:
            return action()
        except Exception as error:
            logger.warning(f"TensorBoard logging has stopped: {type(error).__name__}: {error}")
            self._board = None
            return None

"""Shows how far a run is: as a bar in a terminal or a notebook, and as lines in a log."""

import html
import sys
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxrlhf.log import console, logger


class LogLines:
    def __init__(self, steps: int | None) -> None:
        self._total = f"/{steps}" if steps else ""

    def show(self, step: int, status: str) -> None:
        logger.info(f"step {step}{self._total}  {status}")

    def close(self) -> None:
        pass


class TerminalBar:
    def __init__(self, done: int, steps: int) -> None:
        self._bar = Progress(BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), console=console)
        self._task = self._bar.add_task("compiling", total=steps, completed=done)
        self._bar.start()

    def show(self, step: int, status: str) -> None:
        self._bar.update(self._task, completed=step, description=status)

    def close(self) -> None:
        self._bar.stop()


class NotebookBar:
    """One output that is replaced at each step. It is plain HTML, so it needs no widgets and is saved with the page."""

    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._output = sys.modules["IPython.display"].display(self._forms(done, "compiling"), raw=True, display_id=True)

    def show(self, step: int, status: str) -> None:
        self._output.update(self._forms(step, status), raw=True)

    def close(self) -> None:
        pass

    def _forms(self, step: int, status: str) -> dict[str, Any]:
        text = f"{step}/{self._steps}  {status}"
        bar = f'<progress value="{step}" max="{self._steps}"></progress>'
        return {
            "text/plain": text,
            "text/html": f'{bar} <span style="white-space: pre-wrap">{html.escape(text)}</span>',
        }


def open_progress(done: int, steps: int | None) -> LogLines | TerminalBar | NotebookBar:
    if steps is None:
        return LogLines(steps)
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return NotebookBar(done, steps)
    return TerminalBar(done, steps) if console.is_terminal else LogLines(steps)

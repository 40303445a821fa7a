"""Gathers what the report shows of each run, and fills in the template."""

import dataclasses
import datetime
import math
from collections.abc import Sequence
from typing import Any

import jinja2

from jaxrlhf.data.messages import with_calls_as_text
from jaxrlhf.errors import UserError
from jaxrlhf.log import printable
from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.comparison import Line, before_and_after, prompt_text
from jaxrlhf.tracking.report import curves, drawing, samples, settings, summary
from jaxrlhf.tracking.report.history import History, read_history

_PAIRS_SHOWN = 6
_PAIRS_SHOWN_IN_A_COMPARISON = 3


@dataclasses.dataclass(frozen=True)
class _Run:
    name: str
    config: dict[str, Any]
    versions: dict[str, str | None]
    changes: list[dict[str, Any]]
    history: History
    completions: list[tuple[Line, Line]]
    favoured: list[samples.Favoured]


def render_report(runs: Sequence[RunFolder]) -> str:
    """One self-contained page. Any thread may call this, also while the runs are being written."""
    count = _PAIRS_SHOWN if len(runs) == 1 else _PAIRS_SHOWN_IN_A_COMPARISON
    shown = [_read(run, name, count) for run, name in zip(runs, _names(runs), strict=True)]
    rows = settings.settings_table([run.config for run in shown])
    own_names = [name for run in shown if _is_own_loop(run.config) for name in run.history.columns]
    page = _environment.get_template("page.html.jinja").render(
        runs=shown,
        charts=curves.charts_of([run.history for run in shown], own_names),
        settings=rows,
        differing=settings.differing(rows),
        results=summary.side_by_side([run.history for run in shown]),
        written=datetime.datetime.now(datetime.UTC),
    )
    # Control characters and lone surrogates become visible escapes, and the page is always valid UTF-8.
    return printable(page).encode(errors="backslashreplace").decode()


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """As much of the end of each path as it takes to tell the runs apart."""
    paths = [str(run.path).split("/") for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    raise UserError("The same run is named twice. Give each --run once.")


def _read(run: RunFolder, name: str, pairs: int) -> _Run:
    try:
        record = redact(run.require_record())  # Earlier releases recorded some secrets.
        history = read_history(run)
        if _is_own_loop(record["config"]):
            history = dataclasses.replace(history, warnings=())
        # Evaluations answer the same prompts each time, so the latest of them says more than the latest step.
        evaluated = history.held_out("reward")[:, 0].max(initial=0)
        completions = before_and_after(run, int(evaluated) or history.last_step, pairs)
        recorded = dict(record["config"]), record.get("versions", {}), record.get("changes", [])
        return _Run(name, *recorded, history, completions, samples.favoured(run, history.last_step))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the run in {run.path}: {type(error).__name__}: {error}") from error


def _is_own_loop(recorded: dict[str, Any]) -> bool:
    """Its metrics are the user's. They may have any names, and mean anything."""
    return recorded.get("type") == "Policy"


def _number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "none"
    return f"{value:,.0f}" if not value or 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:#.{digits}g}"


def _turn_text(message: dict[str, Any]) -> str:
    reasoning = f"<think>{message['reasoning_content']}</think>\n" if message.get("reasoning_content") else ""
    return reasoning + with_calls_as_text(message)


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{_number(seconds / size)} {unit}"


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.tests["nan"] = math.isnan
_environment.filters.update(
    number=_number,
    whole="{:,}".format,
    duration=_duration,
    prompt_text=prompt_text,
    turn_text=_turn_text,
    headline=summary.headline,
    time_by_phase=summary.time_by_phase,
    svg=drawing.to_svg,
)
_environment.globals.update(
    run_color=drawing.run_color, held_out_color=drawing.held_out_color, most_points=curves.MOST_POINTS
)

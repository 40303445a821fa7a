"""Gathers what the report shows of each run, and fills in the template."""

import dataclasses
import datetime
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from jaxrlhf.data.examples import Message
from jaxrlhf.errors import UserError
from jaxrlhf.log import printable
from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import RunFolder, reading_run
from jaxrlhf.tracking.comparison import Line, before_and_after, ending_of, prompt_text, reasons_of, reference_of
from jaxrlhf.tracking.history import History, is_own_loop, planned_steps, read_history
from jaxrlhf.tracking.report import curves, drawing, samples, settings, sources, summary
from jaxrlhf.tracking.warning_log import RunWarning, warnings_of

_PAIRS_SHOWN = 6
_PAIRS_SHOWN_IN_A_COMPARISON = 3


@dataclasses.dataclass(frozen=True)
class _Run:
    name: str
    config: dict[str, Any]
    steps: int | None
    versions: dict[str, str | None]
    changes: list[dict[str, Any]]
    history: History
    own_metrics: list[str]  # Those of a user's own loop.
    warnings: list[RunWarning]
    has_warning_log: bool
    completions: list[tuple[Line, Line]]
    favoured: list[samples.Favoured]


def render_report(runs: Sequence[RunFolder]) -> str:
    """One self-contained page. Any thread may call this, also while the runs are being written."""
    count = _PAIRS_SHOWN if len(runs) == 1 else _PAIRS_SHOWN_IN_A_COMPARISON
    shown = [_read(run, name, count) for run, name in zip(runs, _names(runs), strict=True)]
    rows = settings.settings_table([run.config for run in shown])
    own_names = [name for run in shown for name in run.own_metrics]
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
    record = redact(run.require_record())  # Earlier releases recorded some secrets.
    with reading_run(run):
        history = read_history(run)
        if not is_own_loop(record):
            history = sources.with_unscored_shares(history, record)
        # Evaluations answer the same prompts each time, so the latest of them says more than the latest step.
        evaluated = history.held_out("reward")[:, 0].max(initial=0)
        return _Run(
            name=name,
            config=dict(record["config"]),
            steps=planned_steps(record),
            versions=record.get("versions", {}),
            changes=record.get("changes", []),
            history=history,
            own_metrics=list(history.columns) if is_own_loop(record) else [],
            warnings=warnings_of(run, record, history),
            has_warning_log=run.warnings.exists(),
            completions=before_and_after(run, int(evaluated) or history.last_step, pairs),
            favoured=samples.favoured(run, history),
        )


def _number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "none"
    if value == 0 or 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}"


def _whole_prompt(line: Line) -> list[Message]:
    """The prompt's messages, or none if `prompt_text` is all of it. An agent's may differ from the row's prompt."""
    if "messages" in line:
        messages = line["messages"][: line.get("prompt_messages", -1)]
    else:
        messages = line["prompt"] if isinstance(line["prompt"], list) else []
    return [] if [message["content"] for message in messages] == [prompt_text(line)] else messages


def _turns(line: Line) -> Iterator[tuple[Message, float | None]]:
    """The messages after the prompt, each of the model's with its reward if an environment gave any."""
    messages = line["messages"][line["prompt_messages"] :] if "prompt_messages" in line else []
    rewards = iter(line["turn_rewards"] if any(line.get("turn_rewards", ())) else ())
    for message in messages:
        reward = next(rewards, None) if message["role"] == "assistant" else None
        yield message, reward


def _call_text(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    return f"{function.get('name')}({json.dumps(function.get('arguments', {}), ensure_ascii=False)})"


def _percent(share: float) -> str:
    """A share above 0 never reads as none."""
    return "< 0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0%", "%")


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{_number(seconds / 3600)} h"
    if seconds >= 90:
        return f"{_number(seconds / 60)} min"
    return "< 0.01 s" if seconds < 0.01 else f"{_number(seconds)} s"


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
    whole_prompt=_whole_prompt,
    turns=_turns,
    call_text=_call_text,
    percent=_percent,
    ending=ending_of,
    reference=reference_of,
    reasons=reasons_of,
    unscored=sources.unscored,
    by_source=sources.by_source,
    headline=summary.headline,
    time_by_phase=summary.time_by_phase,
    svg=drawing.to_svg,
)
_environment.globals.update(
    run_color=drawing.run_color, held_out_color=drawing.held_out_color, most_points=curves.MOST_POINTS
)

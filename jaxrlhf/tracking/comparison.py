"""Reads the lines of saved episodes for display, and pairs those from the start and from the end of a run."""

import itertools
import json
from typing import Any

from jaxrlhf.storage.run_folder import RunFolder

Line = dict[str, Any]
_STEPS_SEARCHED = 3
_ENDINGS = {
    "max_turns": "out of turns",
    "max_episode_tokens": "out of tokens",
    "error": "the environment or agent failed",
}


def before_and_after(run: RunFolder, last_step: int, count: int) -> list[tuple[Line, Line]]:
    """Pairs of samples in file order, not picked by score. The sources take turns."""
    early = run.read_samples("evaluations", 0)
    late = run.read_samples("evaluations", last_step)
    if not (early and late):
        early = run.read_samples("rollouts", 1)
        steps = range(last_step, max(1, last_step - _STEPS_SEARCHED), -1)
        late = [line for step in steps for line in run.read_samples("rollouts", step)]
    firsts = lines_by_source(early)
    lasts = lines_by_source(late)
    by_source = [_pairs(lines, lasts[source]) for source, lines in firsts.items() if source in lasts]
    if not by_source:
        return _pairs(early, late)[:count]
    in_turns = [pair for turn in itertools.zip_longest(*by_source) for pair in turn if pair]
    return in_turns[:count]


def _pairs(early: list[Line], late: list[Line]) -> list[tuple[Line, Line]]:
    """Pairs of an early and a late line, at most one for each prompt. Pairs with the same prompt come first."""
    first = {json.dumps(line["prompt"]): line for line in early}
    last = {json.dumps(line["prompt"]): line for line in late}
    pairs = []
    for prompt in list(first):
        if prompt in last:
            pairs.append((first.pop(prompt), last.pop(prompt)))
    return [*pairs, *zip(first.values(), last.values(), strict=False)]


def lines_by_source(lines: list[Line]) -> dict[str, list[Line]]:
    found: dict[str, list[Line]] = {}
    for line in lines:
        found.setdefault(line.get("source", ""), []).append(line)
    return found


def prompt_text(line: Line) -> str:
    """The prompt, or a conversation's last turn."""
    return line["prompt"] if isinstance(line["prompt"], str) else str(line["prompt"][-1]["content"])


def ending_of(line: Line) -> str:
    """Why the episode did not finish, in words. Empty if it did."""
    return "" if line["finished"] else _ENDINGS.get(line.get("stop_reason", ""), "cut off")


def reference_of(line: Line) -> dict[str, str]:
    """The row's columns beside the prompt, such as its right answer."""
    return _as_texts(line.get("columns", {}))


def reasons_of(line: Line) -> dict[str, str]:
    """What rewards have said beside their scores, such as a judge's answer, and why the episode has failed."""
    return _as_texts(line.get("extra", {}))


def _as_texts(values: dict[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if value is not None
    }

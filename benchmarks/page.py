"""Makes docs/figures.md, and the README's table of headline figures, from the stored results."""

import argparse
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import jinja2

from benchmarks import records
from benchmarks.common import ROOT, Figures, mean_with_error

_START = "<!-- `python -m benchmarks page` writes this table. -->\n"
_END = "<!-- The end of the table. -->\n"


def number(value: Any, form: str = ".2f", unit: str = "") -> str:
    """A figure that the record lacks is left empty."""
    if value is None or isinstance(value, jinja2.Undefined):
        return ""
    return f"{value:{form}}{unit}"


def with_error(value: Figures | None, form: str = ".2f") -> str:
    if not value:
        return ""
    mean = f"{value['mean']:{form}}"
    if not value["error"]:
        return mean
    error = f"{value['error']:{form}}".strip("+%")
    return f"{mean} ± {error}"


def figures(name: str) -> dict[str, Figures]:
    return {case: record["figures"] for case, record in records.load(name).items()}


def measured(*selections: str) -> str:
    """Says when and on what a table was measured. A selection is a benchmark's name, and its cases unless all count."""
    chosen: list[records.Record] = []
    for selection in selections:
        name, *cases = selection.split()
        chosen += [record for case, record in records.load(name).items() if case in cases or not cases]
    notes = dict.fromkeys(record["note"] for record in chosen if "note" in record)
    sentences = [f"Measured {_circumstances(chosen)}.", *notes]
    return f"*{' '.join(sentences)}*"


def _circumstances(group: Collection[records.Record]) -> str:
    dates = sorted({record["date"] for record in group})
    when = f"on {dates[0]}" if len(dates) == 1 else f"from {dates[0]} to {dates[-1]}"
    processors = _listed(record["processor"] for record in group)
    versions = _listed(record["versions"]["jax"] for record in group)
    return f"{when}, on {processors}, with JAX {versions}"


def _listed(items: Iterable[str]) -> str:
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last


def current_files() -> dict[Path, str]:
    """What each file should hold."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "benchmarks/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=number, with_error=with_error, mean_with_error=mean_with_error)
    environment.globals.update(figures=figures, measured=measured)
    before, rest = (ROOT / "README.md").read_text().split(_START)
    _, after = rest.split(_END)
    headlines = environment.get_template("headlines.md.jinja").render()
    return {
        ROOT / "docs/figures.md": environment.get_template("figures.md.jinja").render(),
        ROOT / "README.md": f"{before}{_START}\n{headlines}\n{_END}{after}",
    }


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser("python -m benchmarks page", description=__doc__).parse_args(arguments)
    for file, text in current_files().items():
        file.write_text(text)
    return 0

"""The stored results: a JSON file for each benchmark, with a record for each case.

A record has the `figures`, and the `command`, `date`, `commit`, `processor` and `versions` of the run. It may
have a `note`, which the page shows under its table.
"""

import datetime
import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.common import ROOT

FOLDER = ROOT / "benchmarks/results"
_LIBRARIES = ("jax", "flax", "transformers", "torch", "trl")
_OUTPUTS = ("benchmarks/results", "docs/figures.md", "README.md")

Record = dict[str, Any]


def load(name: str) -> dict[str, Record]:
    file = FOLDER / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def store(name: str, case: str, record: Record) -> None:
    """Replaces that case's record, and keeps the others."""
    text = json.dumps(load(name) | {case: record}, indent=1, default=float)
    (FOLDER / f"{name}.json").write_text(text + "\n")


def origin(arguments: list[str]) -> Record:
    """All of a record but its figures, for a run that starts now."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        for found in importlib.metadata.distributions(name=library):
            versions.setdefault(library, found.version)
    return {
        "command": shlex.join(["python", "-m", "benchmarks", *map(_without_folders, arguments)]),
        "date": datetime.date.today().isoformat(),
        "commit": commit_of(ROOT),
        "processor": machine.describe_host(),
        "versions": versions,
    }


def commit_of(checkout: Path) -> str | None:
    """It ends in "-dirty" if a tracked file has changed, other than the benchmarks' own outputs."""
    if not (checkout / ".git").exists():
        return None
    git = ["git", "-C", str(checkout)]
    commit = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
    exclusions = [f":!{path}" for path in _OUTPUTS]
    changed = subprocess.check_output([*git, "diff", "--name-only", "HEAD", "--", *exclusions])
    return f"{commit}-dirty" if changed else commit


def _without_folders(argument: str) -> str:
    """A path, alone or after `--option=`, becomes its base name."""
    option, equals, value = argument.rpartition("=")
    return option + equals + Path(value).name if os.sep in value else argument

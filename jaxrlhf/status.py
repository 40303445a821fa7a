"""Prints a line for each run: its state, step, latest figures, time left, warnings and size."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from jaxrlhf import cli
from jaxrlhf.errors import UserError


def status(run: str | os.PathLike[str]) -> dict[str, Any]:
    """What `--jsonl` prints for the run."""
    from jaxrlhf.commands.status import read_status

    return dataclasses.asdict(read_status(os.fspath(run)))


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("status", __doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run folder, or a folder of runs")
    parser.add_argument("--jsonl", action="store_true", help="print a JSON object for each run")
    arguments = parser.parse_args(argv)

    from jaxrlhf.commands.status import as_table, read_status, runs_in

    found = []
    problems = []
    for folder in arguments.folders:
        for path in runs_in(folder):
            try:
                found.append(read_status(path))
            except UserError as error:  # It must not hide the other runs.
                problems.append(str(error))
    lines = [json.dumps(dataclasses.asdict(run)) for run in found] if arguments.jsonl else as_table(found)
    for line in lines:
        cli.print_text(line)
    if problems:
        raise UserError(" ".join(problems))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

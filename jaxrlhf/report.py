"""Writes one self-contained HTML page that shows a run, or compares several."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrlhf import cli
from jaxrlhf.errors import UserError
from jaxrlhf.log import printable

Place = str | os.PathLike[str]


def report(run: Place | Sequence[Place], out: Place | None = None) -> Path:
    """Writes the report and gives its path: by default report.html in the run folder, or here for several runs."""
    from etils import epath

    from jaxrlhf.storage.run_folder import RunFolder, is_in_bucket
    from jaxrlhf.tracking.report import render_report

    paths = [run] if isinstance(run, str | os.PathLike) else run
    runs = [RunFolder(os.fspath(path)) for path in paths]
    if not runs:
        raise UserError("A report needs at least one run folder.")
    page = render_report(runs)
    default = runs[0].path / "report.html" if len(runs) == 1 else "report.html"
    file = epath.Path(out or default).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(page.encode())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error}. Name another file with --out.") from error
    return file if is_in_bucket(file) else Path(file)


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("report", __doc__)
    parser.add_argument("--run", required=True, action="append", metavar="DIR", help="a run folder; repeat to compare")
    parser.add_argument("--out", metavar="FILE", help="default: report.html in the run folder, or here for several")
    arguments = parser.parse_args(argv)
    file = report(arguments.run, arguments.out)
    print(printable(f"The report is in {file}"))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

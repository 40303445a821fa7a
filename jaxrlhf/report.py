"""Writes one self-contained HTML page that shows a run, or compares several."""

import sys
from collections.abc import Sequence

from jaxrlhf import cli
from jaxrlhf.errors import UserError
from jaxrlhf.log import printable


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("report", __doc__)
    parser.add_argument("--run", required=True, action="append", metavar="DIR", help="a run folder; repeat to compare")
    parser.add_argument("--out", metavar="FILE", help="default: report.html in the run folder, or here for several")
    arguments = parser.parse_args(argv)

    from etils import epath

    from jaxrlhf.storage.run_folder import RunFolder
    from jaxrlhf.tracking.report import render_report

    runs = [RunFolder(path) for path in arguments.run]
    page = render_report(runs)
    default = runs[0].path / "report.html" if len(runs) == 1 else "report.html"
    out = epath.Path(arguments.out or default).expanduser()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(page.encode())
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Name another file with --out.") from error
    print(printable(f"The report is in {out}"))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

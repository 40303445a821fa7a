"""Frees disk space in a run folder, after listing what will go. The latest and best checkpoints and the export stay."""

import os
import sys
from collections.abc import Sequence

from jaxrlhf import cli


def clean(
    run: str | os.PathLike[str], *, keep: int = 1, keep_rollouts: int | None = None, dry_run: bool = False
) -> list[str]:
    """Gives the paths that it has deleted, or with `dry_run` would delete. It does not ask."""
    from jaxrlhf.commands.cleaning import Cleaning

    cleaning = Cleaning(os.fspath(run), keep, keep_rollouts)
    plan = cleaning.plan()
    items = plan.going if dry_run else cleaning.delete(plan)
    return [str(item.path) for item in items]


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("clean", __doc__)
    parser.add_argument("--run", required=True, metavar="DIR", help="a run folder. The run may be training.")
    parser.add_argument("--keep", type=int, default=1, metavar="N", help="the latest checkpoints that stay (1)")
    parser.add_argument(
        "--keep-rollouts", type=int, metavar="N", help="keep the episodes of only the first and the latest N steps"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would go")
    parser.add_argument("--yes", action="store_true", help="in a terminal, do not ask before deleting")
    arguments = parser.parse_args(argv)

    from jaxrlhf.commands.cleaning import Cleaning, listing, total_size

    cleaning = Cleaning(arguments.run, arguments.keep, arguments.keep_rollouts)
    plan = cleaning.plan()
    cli.print_text("\n".join(listing(plan)))
    if not plan.going:
        return
    must_ask = sys.stdin.isatty() and not arguments.yes
    if arguments.dry_run or (must_ask and not _agrees()):
        print("Nothing was deleted.")
        return
    deleted = cleaning.delete(plan)
    print(f"Freed {total_size(deleted)}.")


def _agrees() -> bool:
    print("Delete these? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

"""Shows a run's episodes with their masks, rewards and reasons. By default, those of the latest step."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from jaxrlhf import cli


def episodes(
    run: str | os.PathLike[str],
    *,
    step: int | None = None,
    source: str | None = None,
    row: str | None = None,
    worst: int | None = None,
    best: int | None = None,
    unscored: bool = False,
    held_out: bool = False,
) -> list[dict[str, Any]]:
    """The lines that `--jsonl` prints."""
    from jaxrlhf.commands.episode_search import Search

    return Search(step, source, row, worst, best, unscored, held_out).find(os.fspath(run)).shown


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("episodes", __doc__)
    parser.add_argument("--run", required=True, metavar="DIR", help="a run folder")
    parser.add_argument("--step", type=int, metavar="N", help="default: the latest one that has such episodes")
    parser.add_argument("--source", metavar="LABEL", help="only this source's")
    parser.add_argument("--row", metavar="ID", help="follow one row through all steps. The id's beginning is enough.")
    parser.add_argument("--worst", type=int, metavar="N", help="only the N with the lowest rewards")
    parser.add_argument("--best", type=int, metavar="N", help="only the N with the highest rewards")
    parser.add_argument("--unscored", action="store_true", help="only those that got no score")
    parser.add_argument("--held-out", action="store_true", help="those of an evaluation, and not of training")
    parser.add_argument("--jsonl", action="store_true", help="print their lines, with token ids and log-probabilities")
    options = vars(parser.parse_args(argv))
    run_dir = options.pop("run")
    as_json = options.pop("jsonl")

    from jaxrlhf.commands.episode_search import Search
    from jaxrlhf.commands.episode_text import as_text

    found = Search(**options).find(run_dir)
    texts = map(json.dumps, found.shown) if as_json else as_text(found)
    for text in texts:
        cli.print_text(text)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

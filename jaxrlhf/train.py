"""Runs the stage that the config's type names. The same command again resumes."""

import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli
from jaxrlhf.log import printable

if TYPE_CHECKING:
    from jaxrlhf.storage.run_folder import RunFolder

_COMPLETIONS_SHOWN = 3
_CHARACTERS_SHOWN = 200


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("train", __doc__)
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume although settings, data or models have changed"
    )
    parser.add_argument("--profile", action="store_true", help="write a trace of the second step to RUN_DIR/profile")
    parser.add_argument("--fork", metavar="RUN_DIR[:STEP]", help="start from the whole state of another run")
    cli.add_cluster_arguments(parser)
    arguments, settings = cli.parse_with_config(parser, argv)

    from jaxrlhf.commands.cluster import in_cluster
    from jaxrlhf.training.running import run_stage

    with in_cluster(arguments):
        run_stage(
            settings,
            allow_changes=arguments.allow_changes,
            profile=arguments.profile,
            fork=arguments.fork,
            show_result=_show_result,
        )


def _show_result(run: "RunFolder") -> None:
    with contextlib.suppress(OSError):  # The run has finished, even if the terminal is gone.
        _show_completions(run)
        print(f"The model is in {run.export}", flush=True)


def _show_completions(run: "RunFolder") -> None:
    from jaxrlhf.tracking.comparison import before_and_after, prompt_text

    for pair in before_and_after(run, len(run.read_metrics()), _COMPLETIONS_SHOWN):
        early, late = pair
        labels = ("Before", "After ") if early["prompt"] == late["prompt"] else ("Early in the run", "Late in the run ")
        for when, line in zip(labels, pair, strict=True):
            reward = "none" if line["reward"] is None else f"{line['reward']:.2f}"
            text = f"[{prompt_text(line)[-_CHARACTERS_SHOWN:]}]{line['completion'][:_CHARACTERS_SHOWN]}"
            print(f"{when} (reward {reward}): {printable(' '.join(text.split()))}")
        print()


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

"""Runs the stage that the config's type names. The same command again resumes."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli
from jaxrlhf.errors import HostError
from jaxrlhf.log import console, printable

if TYPE_CHECKING:
    from jaxrlhf.storage.run_folder import RunFolder

_REPLIES_SHOWN, _CHARACTERS_SHOWN = 3, 200


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("train", __doc__)
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume although settings, data or models have changed"
    )
    parser.add_argument("--profile", action="store_true", help="write a trace of the second step to RUN_DIR/profile")
    group = parser.add_argument_group("several hosts", "TPU pods and Slurm's srun need none of these.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
    group.add_argument("--join-timeout", type=int, default=300, metavar="S", help="seconds to wait for all (300)")
    arguments, settings = cli.parse_with_config(parser, argv)

    from jaxrlhf.runtime import cluster
    from jaxrlhf.stages.running import run_stage

    cluster.join_cluster(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.join_timeout)
    with _ending_at_once_if_alone():
        run_stage(settings, allow_changes=arguments.allow_changes, profile=arguments.profile, show_result=_show_result)


@contextlib.contextmanager
def _ending_at_once_if_alone() -> Iterator[None]:
    """At an ordinary exit JAX waits for the other hosts, which may be gone or waiting for this one."""
    from jaxrlhf.runtime import hosts, lost_hosts

    if hosts.count() > 1:
        lost_hosts.filter_native_log()
    try:
        yield
    except BaseException as error:
        if hosts.is_raised_on_all(error):
            raise
        try:
            if lost_hosts.is_lost_host(error):
                lost_hosts.report_lost_host()
            elif isinstance(error, HostError):
                cli.report_error(error)
            else:
                text = "Stopped." if isinstance(error, KeyboardInterrupt) else traceback.format_exc()
                console.print(printable(text), soft_wrap=True)
        finally:
            os._exit(1)


def _show_result(run: "RunFolder") -> None:
    with contextlib.suppress(OSError):  # The run is whole, whatever has become of the terminal.
        _show_replies(run)
        print(f"The model is in {run.export}", flush=True)


def _show_replies(run: "RunFolder") -> None:
    from jaxrlhf.tracking.comparison import before_and_after, prompt_text

    for pair in before_and_after(run, len(run.read_metrics()), _REPLIES_SHOWN):
        for when, line in zip(("Before", "After "), pair, strict=True):
            reward = "none" if line["reward"] is None else f"{line['reward']:.2f}"
            text = f"[{prompt_text(line)[-_CHARACTERS_SHOWN:]}]{line['completion'][:_CHARACTERS_SHOWN]}"
            print(f"{when} (reward {reward}): {printable(' '.join(text.split()))}")
        print()


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

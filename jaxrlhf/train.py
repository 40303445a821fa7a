"""Runs the stage that the config's type names. The same command again resumes."""

import os
import sys
from collections.abc import Sequence

import jaxrlhf
from jaxrlhf import cli
from jaxrlhf.errors import HostError
from jaxrlhf.log import printable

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

    from jaxrlhf.runtime import cluster, hosts

    cluster.join_cluster(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.join_timeout)
    with hosts.ending_at_once_on_crash():
        try:
            export = jaxrlhf.run(settings, allow_changes=arguments.allow_changes, profile=arguments.profile)
        except HostError as error:
            if hosts.count() > 1:  # An ordinary exit would wait for the others, which are waiting for this host.
                os._exit(cli.report_error(error))
            raise
    if hosts.is_leader():
        _show_replies(settings.run_dir)
        print(f"The model is in {export}")


def _show_replies(run_dir: str) -> None:
    from jaxrlhf.runtime.run_folder import RunFolder
    from jaxrlhf.tracking.comparison import before_and_after, prompt_text

    run = RunFolder(run_dir)
    for pair in before_and_after(run, len(run.read_metrics()), _REPLIES_SHOWN):
        for when, line in zip(("Before", "After "), pair, strict=True):
            reward = "none" if line["reward"] is None else f"{line['reward']:.2f}"
            text = f"[{prompt_text(line)[-_CHARACTERS_SHOWN:]}]{line['completion'][:_CHARACTERS_SHOWN]}"
            print(f"{when} (reward {reward}): {printable(' '.join(text.split()))}")
        print()


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

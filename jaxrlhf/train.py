"""Runs the stage that the config's type names. The same command again resumes."""

import sys
from collections.abc import Sequence

import jaxrlhf
from jaxrlhf import cli
from jaxrlhf.log import printable

_REPLIES_SHOWN, _CHARACTERS_SHOWN = 3, 200


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("train", __doc__)
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume although settings, data or models have changed"
    )
    arguments, settings = cli.parse_with_config(parser, argv)
    export = jaxrlhf.run(settings, allow_changes=arguments.allow_changes)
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

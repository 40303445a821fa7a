"""Shows the data as the model will get it. Loads no weights."""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli, config
from jaxrlhf.config.stages import not_runnable
from jaxrlhf.log import log_to_console, printable

if TYPE_CHECKING:
    from jaxrlhf.data.stage_data import StageData
    from jaxrlhf.data.tokenizer import Tokenizer


def preview(stage: config.Stage, examples: int = 3) -> str:
    """The command's text, with so many examples of each source."""
    from jaxrlhf.data import display

    data, tokenizer = _load(stage)
    lines = list(display.preview_lines(data, tokenizer, examples))
    if isinstance(stage, config.Online) and stage.rollout.has_turns:
        lines += display.episode_lines(next(iter(data.whole[0][1])), stage.rollout, tokenizer)
    return printable("\n".join(lines))


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("preview", __doc__)
    parser.add_argument("--jsonl", action="store_true", help="print every kept row's input_ids and loss_mask")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="examples shown of each source (3)")
    arguments, stage = cli.parse_with_config(parser, argv)
    if arguments.jsonl:
        from jaxrlhf.data import display

        has_margin = isinstance(stage, config.RewardTraining) and stage.margin_column is not None
        for _, dataset in _load(stage)[0].whole:
            for example in dataset:
                print(json.dumps(display.as_record(example, with_margin=has_margin)))
    else:
        encoding = sys.stdout.encoding or "utf-8"  # A terminal that is not UTF-8 gets escapes rather than a crash.
        print(preview(stage, arguments.examples).encode(encoding, "backslashreplace").decode(encoding))


def _load(stage: config.Stage) -> tuple["StageData", "Tokenizer"]:
    # Deferred, so that --help and a mistake in the config are answered at once.
    from jaxrlhf.data.stage_data import load_stage_data
    from jaxrlhf.hf.folder import open_model

    if not isinstance(stage, config.Online | config.Offline):
        raise not_runnable(stage)
    log_to_console()
    model = open_model(stage.actor if isinstance(stage, config.Online) else stage.model)
    tools = None
    if isinstance(stage, config.Online) and stage.rollout.has_turns:
        from jaxrlhf.rollout.environments import Environments

        with contextlib.closing(Environments(stage.rollout)) as environments:
            environments.recycle()
            tools = environments.schemas
    return load_stage_data(stage, model.tokenizer, model.vocab_size, tools), model.tokenizer


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

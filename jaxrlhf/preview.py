"""Shows the data as the model will get it. Loads no weights."""

import json
import sys
from collections.abc import Sequence

from jaxrlhf import cli, config
from jaxrlhf.log import printable


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("preview", __doc__)
    parser.add_argument("--jsonl", action="store_true", help="print every kept row's input_ids and loss_mask")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="examples shown of each source (3)")
    arguments, stage = cli.parse_with_config(parser, argv)

    # Deferred, so that --help and a mistake in the config are answered at once.
    from jaxrlhf.data import display
    from jaxrlhf.data.stage_data import load_stage_data
    from jaxrlhf.hf.folder import open_model

    assert isinstance(stage, config.Online | config.Offline)
    model = open_model(stage.actor if isinstance(stage, config.Online) else stage.model)
    data = load_stage_data(stage, model.tokenizer, model.vocab_size)
    if arguments.jsonl:
        has_margin = isinstance(stage, config.RewardTraining) and stage.margin_column is not None
        for _, dataset in data.whole:
            for example in dataset:
                print(json.dumps(display.as_record(example, with_margin=has_margin)))
    else:
        text = printable("\n".join(display.preview_lines(data, model.tokenizer, arguments.examples)))
        encoding = sys.stdout.encoding or "utf-8"  # A terminal that is not UTF-8 gets escapes rather than a crash.
        print(text.encode(encoding, "backslashreplace").decode(encoding))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

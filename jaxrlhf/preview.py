"""Shows the data as the model will get it. Loads no weights."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli, config
from jaxrlhf.config.sources import Task
from jaxrlhf.config.stages import not_runnable
from jaxrlhf.errors import UserError
from jaxrlhf.log import log_to_console, logger, printable

if TYPE_CHECKING:
    from jaxrlhf.data.stage_data import StageData
    from jaxrlhf.data.tokenizer import Tokenizer
    from jaxrlhf.rewards.sharing import SharedReward


def preview(stage: config.Stage, examples: int = 3) -> str:
    """The command's text, with so many examples of each source."""
    from jaxrlhf.data import display
    from jaxrlhf.rewards.sharing import shared_rewards

    data, tokenizer = _load(stage)
    tasks = stage.tasks if isinstance(stage, config.Online) else []
    shared = shared_rewards([task.rewards for task in tasks])
    for reward in shared:
        _warn_of_missing_columns(reward, tasks, data)
    rewards = [{each.name: each.weights[n] for each in shared if n in each.weights} for n in range(len(tasks))]
    lines = list(display.preview_lines(data, tokenizer, examples, list(zip(tasks, rewards, strict=True))))
    if isinstance(stage, config.Online) and len(stage.data) > 1:
        lines.append(display.shares_line(stage, data))
    return printable("\n".join(lines))


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("preview", __doc__)
    parser.add_argument("--jsonl", action="store_true", help="print every kept row's input_ids and loss_mask")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="examples shown of each source (3)")
    arguments, stage = cli.parse_with_config(parser, argv)
    if arguments.jsonl:
        from jaxrlhf.data import display

        has_margin = isinstance(stage, config.RewardTraining) and stage.margin_column is not None
        data, _ = _load(stage)
        for _, dataset in data.whole:
            for example in dataset:
                print(json.dumps(display.as_record(example, with_margin=has_margin)))
    else:
        cli.print_text(preview(stage, arguments.examples))


def _warn_of_missing_columns(reward: "SharedReward", tasks: Sequence[Task], data: "StageData") -> None:
    """It does not raise, since the preview shows which columns there are."""
    from jaxrlhf.rewards.keywords import Keywords

    if not isinstance(reward.options, config.RewardFunction):
        return
    columns = []
    for number in reward.weights:
        _, rows = data.whole[number]
        columns += tasks[number].reward_columns(rows.column_names)
    try:
        Keywords(reward.options.fn, reward.title, columns)
    except UserError as error:
        logger.warning(f"Training would stop with this error: {error}")


def _load(stage: config.Stage) -> tuple["StageData", "Tokenizer"]:
    # Deferred, so that --help and a mistake in the config are answered at once.
    from jaxrlhf.data.stage_data import load_stage_data
    from jaxrlhf.hf.folder import open_model

    if not isinstance(stage, config.Online | config.Offline):
        raise not_runnable(stage)
    log_to_console()
    model = open_model(stage.actor if isinstance(stage, config.Online) else stage.model)
    tools = []
    if isinstance(stage, config.Online) and stage.widest_rollout.has_turns:
        from jaxrlhf.rollout.tasks import open_environments

        environments = open_environments(stage.tasks)
        tools = [each.schemas if each else None for each in environments]
        for each in filter(None, environments):
            each.close()
    return load_stage_data(stage, model.tokenizer, model.vocab_size, tools), model.tokenizer


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

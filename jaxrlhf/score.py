"""Writes a reward model's score for each conversation, as JSON Lines in input order."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from jaxrlhf import cli, config
from jaxrlhf.config.checks import checked
from jaxrlhf.log import log_to_console
from jaxrlhf.runtime.out_of_memory import FOR_SCORE, explaining_out_of_memory


def score(model: config.RewardModel | str | os.PathLike[str], data: Any) -> list[dict[str, Any]]:
    """The command's lines. `data` is a `config.Source`, or anything that one takes."""
    from jaxrlhf.commands.inference import any_rows, scored_lines

    log_to_console()
    with explaining_out_of_memory(FOR_SCORE):
        return list(scored_lines(checked(model, config.RewardModel, "model"), any_rows(data)))


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("score", __doc__)
    cli.add_file_arguments(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="longer input is cut")
    parser.add_argument("--reward-token-id", type=int, metavar="ID", help="a token that must end the input")
    arguments = parser.parse_args(argv)
    reward = config.RewardModel(
        arguments.model,
        base=arguments.base,
        label=arguments.label,
        max_tokens=arguments.max_tokens,
        text_pair=arguments.text_pair,
        reward_token_id=arguments.reward_token_id,
        **cli.model_options(arguments),
    )

    from jaxrlhf.commands.inference import scored_lines

    with explaining_out_of_memory(FOR_SCORE):
        source = cli.source_of(arguments)
        cli.write_lines(scored_lines(reward, source), arguments.out, source)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

"""Writes a reward model's score for each conversation, as JSON Lines in input order."""

import sys
from collections.abc import Sequence

from jaxrlhf import cli, config
from jaxrlhf.runtime.out_of_memory import FOR_SCORE, explaining_out_of_memory


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("score", __doc__)
    cli.add_file_arguments(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="longer input loses its beginning")
    parser.add_argument("--reward-token-id", type=int, metavar="ID", help="a token that must end the input")
    parser.add_argument("--text-pair", action="store_true", help="prompt and completion as two segments, for encoders")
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

    from jaxrlhf.commands.inference import score_file

    with explaining_out_of_memory(FOR_SCORE):
        count = score_file(reward, cli.source_of(arguments), arguments.out)
    print(f"{count:,} lines are in {arguments.out}")


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

"""Samples a reply to each prompt, as JSON Lines in input order. With a reward model, keeps the best of several."""

import sys
from collections.abc import Sequence

from jaxrlhf import cli, config
from jaxrlhf.errors import UserError
from jaxrlhf.runtime.out_of_memory import FOR_GENERATE, explaining_out_of_memory


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("generate", __doc__)
    cli.add_file_arguments(parser)
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="replies to each prompt (1)")
    parser.add_argument("--reward-model", metavar="PATH", help="scores the replies, and picks the best")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="the longest reply (256)")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest token (1)")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if arguments.seed < 0:
        raise UserError("--seed must be at least 0.")
    options, greedy = cli.model_options(arguments), arguments.temperature == 0
    rollout = config.Rollout(
        samples_per_prompt=arguments.samples,
        max_new_tokens=arguments.max_new_tokens,
        temperature=1.0 if greedy else arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
    )
    reward = arguments.reward_model and config.RewardModel(arguments.reward_model, label=arguments.label, **options)

    from jaxrlhf.commands.inference import generate_file

    model, source = config.Model(arguments.model, base=arguments.base, **options), cli.source_of(arguments)
    with explaining_out_of_memory(FOR_GENERATE):
        count = generate_file(model, source, arguments.out, rollout, reward, seed=arguments.seed, greedy=greedy)
    print(f"{count:,} lines are in {arguments.out}")


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

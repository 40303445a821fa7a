"""Samples a completion of each prompt, as JSON Lines in input order. With a reward model, keeps the best of several."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrlhf import cli, config
from jaxrlhf.config.checks import Natural, checked
from jaxrlhf.log import log_to_console
from jaxrlhf.runtime.out_of_memory import FOR_GENERATE, explaining_out_of_memory


def generate(
    model: config.Model | str | os.PathLike[str],
    data: Any,
    *,
    reward_model: config.RewardModel | str | os.PathLike[str] | None = None,
    samples: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """The command's lines. `data` is a `config.Source`, anything that one takes, or a list of prompts."""
    log_to_console()
    with explaining_out_of_memory(FOR_GENERATE):
        return list(_lines(model, data, reward_model, seed, samples, max_new_tokens, temperature, top_k, top_p))


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("generate", __doc__)
    cli.add_file_arguments(parser)
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="completions of each prompt (1)")
    parser.add_argument("--reward-model", metavar="PATH", help="scores the completions, and picks the best")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="the longest completion (256)")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest token (1)")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    options = cli.model_options(arguments)
    source = cli.source_of(arguments)
    reward = None
    if arguments.reward_model:
        reward = config.RewardModel(
            arguments.reward_model, label=arguments.label, text_pair=arguments.text_pair, **options
        )
    model = config.Model(arguments.model, base=arguments.base, **options)
    sampling = [getattr(arguments, name) for name in ("samples", "max_new_tokens", "temperature", "top_k", "top_p")]
    with explaining_out_of_memory(FOR_GENERATE):
        lines = _lines(model, source, reward, arguments.seed, *sampling)
        cli.write_lines(lines, arguments.out, source)


def _lines(
    model: Any,
    data: Any,
    reward_model: Any,
    seed: int,
    samples: int,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
) -> Iterator[dict[str, Any]]:
    model = checked(model, config.Model, "model")
    reward = checked(reward_model, config.RewardModel | None, "reward_model")
    seed = checked(seed, Natural, "--seed")
    is_plain = model.attention == "plain"
    rollout = config.Rollout(
        samples_per_prompt=samples,
        max_new_tokens=max_new_tokens,
        temperature=temperature or 1.0,
        top_k=top_k,
        top_p=top_p,
        engine=config.JaxSampler(attention="plain" if is_plain else "auto", cuda_graph=not is_plain),
    )

    from jaxrlhf.commands.inference import any_rows, generated_lines

    return generated_lines(model, any_rows(data), rollout, reward, seed=seed, greedy=temperature == 0)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

"""A conversation with a model in the terminal, with the template and the sampling of its run."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli, config
from jaxrlhf.config.checks import Count, Natural, checked
from jaxrlhf.log import show
from jaxrlhf.runtime.out_of_memory import FOR_SERVE, explaining_out_of_memory

if TYPE_CHECKING:
    from jaxrlhf.commands.conversation import Conversation

_NEW = "/new"


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("chat", __doc__)
    parser.epilog = f"Each line is a message. {_NEW} starts again, Ctrl-C stops a reply, and Ctrl-D ends."
    cli.add_model_arguments(parser)
    cli.add_sampling_arguments(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="default: the run's, if all its sources have the same")
    parser.add_argument("--no-chat", action="store_true", help="continue each line as plain text, with no template")
    parser.add_argument("--max-new-tokens", type=int, default=1024, metavar="N", help="the longest reply (1024)")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of the whole conversation (default: up to 16384)")
    parser.add_argument("--seed", type=int, help="makes the replies repeat")
    arguments = parser.parse_args(argv)
    model = config.Model(arguments.model, base=arguments.base, **cli.model_options(arguments))
    sampling = cli.checked_sampling(arguments.temperature, arguments.top_k, arguments.top_p)
    max_tokens = checked(arguments.max_tokens, Count | None, "--max-tokens")
    limit = checked(arguments.max_new_tokens, Count, "--max-new-tokens")
    seed = checked(arguments.seed, Natural | None, "--seed")

    from jaxrlhf.commands.conversation import Conversation

    with explaining_out_of_memory(FOR_SERVE):
        conversation = Conversation(model, max_tokens, sampling, arguments.system_prompt, arguments.no_chat, seed)
        with conversation.loaded():
            show(f"{conversation.description} {parser.epilog}")
            for text in _typed_lines():
                if text.strip() == _NEW:
                    conversation.start_again()
                elif text.strip():
                    _answer(conversation, text, limit)


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    import readline  # noqa: F401 (it gives `input` line editing and a history)

    try:
        while True:
            yield input("> ")
    except (EOFError, KeyboardInterrupt):
        print()


def _answer(conversation: "Conversation", text: str, limit: int) -> None:
    try:
        remark = conversation.answer(text, limit, lambda piece: cli.print_text(piece, end=""))
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        remark = "Stopped. The conversation goes on without that message and its reply."
    cli.print_text("")
    if remark:
        show(remark, "yellow")


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

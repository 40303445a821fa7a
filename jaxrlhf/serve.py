"""Serves a model on loopback, through OpenAI's and Anthropic's HTTP interfaces."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli, config
from jaxrlhf.config.checks import Count, Natural, checked
from jaxrlhf.log import log_to_console, show
from jaxrlhf.runtime import signals
from jaxrlhf.runtime.out_of_memory import FOR_SERVE, explaining_out_of_memory

if TYPE_CHECKING:
    from jaxrlhf.commands.serving import Server

_KEY_VARIABLE = "JAXRLHF_API_KEY"


@contextlib.contextmanager
def serve(
    model: config.Model | str | os.PathLike[str],
    *,
    port: int = 0,
    max_tokens: int | None = None,
    slots: int = 16,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Iterator["Server"]:
    """Serves in the background, within a `with` block. What it gives has `base_url` and `api_key`."""
    log_to_console()
    model = checked(model, config.Model, "model")
    port = checked(port, Natural, "--port")
    max_tokens = checked(max_tokens, Count | None, "--max-tokens")
    slots = checked(slots, Count, "--slots")
    sampling = cli.checked_sampling(temperature, top_k, top_p)
    key = os.environ.get(_KEY_VARIABLE) or secrets.token_hex(24)

    from jaxrlhf.commands.serving import Server

    with explaining_out_of_memory(FOR_SERVE), Server(model, key, max_tokens, slots, sampling).running(port) as server:
        yield server


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("serve", __doc__)
    parser.epilog = f"The key is random, unless ${_KEY_VARIABLE} sets it. A request may set its own temperature."
    cli.add_model_arguments(parser)
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free one")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of a request with its reply (16384 at most)")
    parser.add_argument("--slots", type=int, default=16, metavar="N", help="requests that are decoded at once (16)")
    cli.add_sampling_arguments(parser)
    arguments = parser.parse_args(argv)
    model = config.Model(arguments.model, base=arguments.base, **cli.model_options(arguments))
    names = ("port", "max_tokens", "slots", "temperature", "top_k", "top_p")
    options = {name: getattr(arguments, name) for name in names}

    with serve(model, **options) as server, signals.noting_stop_requests():
        shown_key = f"${_KEY_VARIABLE}" if os.environ.get(_KEY_VARIABLE) else server.api_key
        print(f"OPENAI_BASE_URL={server.base_url}")
        print(f"OPENAI_API_KEY={shown_key}", flush=True)
        show("Serving. Ctrl-C stops it.")
        server.wait(until=signals.stop_requested)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))

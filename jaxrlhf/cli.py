"""What all commands share: argument parsing, and errors as one message and an exit status."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.errors import Interrupted, RunError, UserError
from jaxrlhf.log import console, log_to_console, printable

_EXIT_STATUS = {UserError: 2, RunError: 1, Interrupted: 75}


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"jaxrlhf {command}", description=description, allow_abbrev=False)


def parse_with_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, config.Stage]:
    """Adds `--config` and its overrides to a parser, and gives the arguments and the loaded config."""
    parser.add_argument("--config", required=True, metavar="FILE", help="a config file, or a shipped config's name")
    parser.epilog = "Override any field as --config.steps=10 or --config.data[0].path=mine.jsonl."
    arguments, overrides = parser.parse_known_args(argv)
    return arguments, load_config(arguments.config, overrides)


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> int:
    """Runs a command and gives its exit status."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    log_to_console()
    try:
        command(sys.argv[1:] if argv is None else argv)
    except (UserError, RunError, Interrupted) as error:
        prefix = "" if isinstance(error, Interrupted) else "Error: "
        console.print(printable(f"{prefix}{error}"), soft_wrap=True)
        return next(status for kind, status in _EXIT_STATUS.items() if isinstance(error, kind))
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        console.print("Stopped.")
        return 1
    return 0

"""What all commands share: argument parsing, and errors as one message and an exit status."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.errors import DoesNotFit, Interrupted, RunError, UserError
from jaxrlhf.log import console, log_to_console, printable
from jaxrlhf.runtime.tpus import WITHOUT_A_TPU, has_tpu_devices

_EXIT_STATUS = {UserError: 2, RunError: 1, DoesNotFit: 3, Interrupted: 75}


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"jaxrlhf {command}", description=description, allow_abbrev=False)


def parse_with_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, config.Stage]:
    """Adds `--config` and its overrides to a parser, and gives the arguments and the loaded config."""
    parser.add_argument("--config", required=True, metavar="FILE", help="a config file, or a shipped config's name")
    parser.epilog = "Override any field as --config.steps=10 or --config.data[0].path=mine.jsonl."
    arguments, overrides = parser.parse_known_args(argv)
    return arguments, load_config(arguments.config, overrides)


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of commands that run a model over a file."""
    parser.add_argument("--model", required=True, metavar="PATH", help="a Hub name or a folder")
    parser.add_argument("--data", required=True, metavar="FILE", help="in any format and layout that `train` reads")
    parser.add_argument("--out", required=True, metavar="FILE", help="the JSON Lines file to write")
    parser.add_argument("--split", help="the split of a Hub data set")
    parser.add_argument("--system-prompt", metavar="TEXT", help="for conversations that have none")
    parser.add_argument("--no-chat", action="store_true", help="keep strings out of the chat template")
    parser.add_argument("--label", help="the class whose probability is a reward model's score")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on accelerators")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="hold the linear layers in 8 or 4 bits")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow the tokenizer's own code")


def source_of(arguments: argparse.Namespace) -> config.Source:
    options = {"split": arguments.split, "system_prompt": arguments.system_prompt, "chat": not arguments.no_chat}
    return config.Source(arguments.data, max_bad_fraction=1, **options)  # Each bad row gets a line that says why.


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("dtype", "quantize", "trust_remote_code")}


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> int:
    """Runs a command and gives its exit status."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    if not has_tpu_devices():  # libtpu may be installed all the same, for `plan`.
        os.environ.update({name: value for name, value in WITHOUT_A_TPU.items() if name not in os.environ})
    log_to_console()
    try:
        command(sys.argv[1:] if argv is None else argv)
    except (UserError, RunError, DoesNotFit, Interrupted) as error:
        prefix = "" if isinstance(error, DoesNotFit | Interrupted) else "Error: "
        console.print(printable(f"{prefix}{error}"), soft_wrap=True)
        return next(status for kind, status in _EXIT_STATUS.items() if isinstance(error, kind))
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        console.print("Stopped.")
        return 1
    return 0

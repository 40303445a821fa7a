"""What all commands share: argument parsing, and errors as one message and an exit status."""

import argparse
import ast
import gc
import itertools
import os
import shutil
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.checks import Natural, NonNegative, PositiveShare, checked
from jaxrlhf.config.describing import all_fields, settings_of
from jaxrlhf.config.loading import SHIPPED_CONFIGS, load_config
from jaxrlhf.errors import DoesNotFit, Interrupted, RunError, UserError
from jaxrlhf.log import discard_output, log_to_console, printable, show
from jaxrlhf.redaction import redact
from jaxrlhf.runtime.attached import quiet_idle_plugins
from jaxrlhf.runtime.storage_failures import explaining_storage_failures

_EXIT_STATUS = {UserError: 2, RunError: 1, DoesNotFit: 3, Interrupted: 75}


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"jaxrlhf {command}", description=description, allow_abbrev=False)


def parse_with_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, config.Stage]:
    """Adds `--config` and its overrides to a parser, and gives the arguments and the loaded config."""
    parser.add_argument("--config", required=True, metavar="FILE", help="a config file, or a shipped config's name")
    parser.epilog = "Override any field as --config.steps=10 or --config.data[0].path=mine.jsonl."
    if {"-h", "--help"} & set(argv):
        print(parser.format_help(), printable(_config_help(parser.prog, argv)), sep="\n", flush=True)
        parser.exit()
    arguments, overrides = parser.parse_known_args(argv)
    return arguments, load_config(arguments.config, overrides)


def _config_help(command: str, argv: Sequence[str]) -> str:
    """The fields of the config that `argv` names, or without one, the shipped configs and the common fields."""
    finder = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, others = finder.parse_known_args(argv)
    if found.config:
        overrides = [
            word
            for before, word in itertools.pairwise(["", *others])
            if word.startswith("--config.") or (before.startswith("--config.") and "=" not in before)
        ]
        stage = load_config(found.config, overrides)
        entries = [(redact(f"--config{path}={value}"), meaning) for path, value, meaning in settings_of(stage)]
        return _section(f"fields of {found.config} ({type(stage).__name__}), with their values", entries)
    shipped = []
    for file in sorted(SHIPPED_CONFIGS.glob("*.py")):
        docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        shipped.append((file.stem, docstring.partition("\n")[0]))
    common = []
    for name, (default, meaning) in all_fields(config.Stage).items():
        flag = f"--config.{name}={default}" if default else f"--config.{name}"
        common.append((flag, meaning))
    sections = [_section("shipped configs", shipped), _section("fields of every config, with their defaults", common)]
    return "\n\n".join([*sections, f"`{command} --config ppo --help` shows all the fields of that config."])


def _section(title: str, entries: Iterable[tuple[str, str]]) -> str:
    """A section of the help, with names and their meanings laid out as argparse lays out options."""
    width = max(shutil.get_terminal_size().columns - 2, 60)
    margin = " " * 24
    lines = [f"{title}:"]
    for name, meaning in entries:
        text = textwrap.fill(meaning, width, initial_indent=margin, subsequent_indent=margin)
        if len(name) + 4 <= len(margin):  # The name fits in the first line's margin.
            lines.append(f"  {name}{text[len(name) + 2 :]}")
        else:
            lines.append(f"  {name}\n{text}")
    return "\n".join(lines)


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "TPU pods and Slurm's srun need none of these.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
    group.add_argument("--join-timeout", type=int, default=300, metavar="S", help="seconds to wait for all (300)")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="PATH", help="a Hub name, a folder, or RUN_DIR[:STEP|:best]")
    parser.add_argument("--base", metavar="PATH", help="for an adapter: another base model than the one that it names")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on accelerators")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="hold the linear layers in 8 or 4 bits")
    kernels = ["auto", "plain", "splash", "hopper", "cudnn"]
    parser.add_argument("--attention", choices=kernels, default="auto", help="the kernel (auto: fused, where one runs)")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow the tokenizer's own code")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The defaults are the model's own, which a run sets to its own.")
    group.add_argument("--temperature", type=float, help="0 takes the likeliest token")
    group.add_argument("--top-k", type=int, metavar="K", help="0 turns it off")
    group.add_argument("--top-p", type=float, metavar="P", help="1 turns it off")


def checked_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    return {
        "temperature": checked(temperature, NonNegative | None, "--temperature"),
        "top_k": checked(top_k, Natural | None, "--top-k"),
        "top_p": checked(top_p, PositiveShare | None, "--top-p"),
    }


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of commands that run a model over a file."""
    add_model_arguments(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="in any format and layout that `train` reads")
    parser.add_argument("--out", required=True, metavar="FILE", help="the JSON Lines file to write")
    parser.add_argument("--split", help="the split of a Hub data set")
    parser.add_argument("--encoding", help="of a text file, such as gbk (default: by the content)")
    parser.add_argument("--system-prompt", metavar="TEXT", help="for conversations that have none")
    parser.add_argument("--no-chat", action="store_true", help="keep strings out of the chat template")
    parser.add_argument("--label", help="the class whose probability is a reward model's score")
    parser.add_argument(
        "--text-pair", action=argparse.BooleanOptionalAction, help="give an encoder prompt and completion as a pair"
    )


def source_of(arguments: argparse.Namespace) -> config.Source:
    return config.Source(
        arguments.data,
        max_bad_fraction=1,  # Each bad row gets a line that says why.
        split=arguments.split,
        system_prompt=arguments.system_prompt,
        encoding=arguments.encoding,
        chat=not arguments.no_chat,
    )


def write_lines(lines: Iterable[dict[str, Any]], out: str, source: config.Source) -> None:
    from jaxrlhf.commands.output import OutputFile

    count = OutputFile(out, [source]).write(lines)
    print(f"{count:,} lines are in {out}")


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("dtype", "quantize", "attention", "trust_remote_code")}


def print_text(text: str, end: str = "\n") -> None:
    """Control characters, and those that the output's encoding lacks, become escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def report_error(error: UserError | RunError | DoesNotFit | Interrupted) -> int:
    """Prints the message, and gives the exit status."""
    prefix = "" if isinstance(error, DoesNotFit | Interrupted) else "Error: "
    show(f"{prefix}{error}")
    return next(status for kind, status in _EXIT_STATUS.items() if isinstance(error, kind))


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    show("".join(traceback.format_exception(error)).rstrip())


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> int:
    """Runs a command and gives its exit status."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    gc.set_threshold(20_000)  # At the default, scanning what imports and traces keep takes a seventh of a start.
    quiet_idle_plugins()
    log_to_console()
    sys.excepthook = _show_traceback
    try:
        with explaining_storage_failures():
            command(sys.argv[1:] if argv is None else argv)
    except (UserError, RunError, DoesNotFit, Interrupted) as error:
        return report_error(error)
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        discard_output(sys.stdout.fileno())
    except KeyboardInterrupt:
        show("Stopped.")
        return 1
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and replace our status with 120.
                discard_output(stream.fileno())
    return 0

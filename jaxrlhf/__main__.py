"""`jaxrlhf NAME` is `python -m jaxrlhf.NAME`."""

import argparse
import importlib
import sys

from jaxrlhf import cli

COMMANDS = (
    *("train", "evaluate", "preview", "plan"),
    *("status", "episodes", "report", "clean", "export"),
    *("chat", "serve", "generate", "score"),
)


def main() -> int:
    modules = {name: importlib.import_module(f"jaxrlhf.{name}") for name in COMMANDS}
    summaries = (f"  {name:10}{str(module.__doc__).splitlines()[0]}" for name, module in modules.items())
    parser = argparse.ArgumentParser(
        "jaxrlhf", epilog="commands:\n" + "\n".join(summaries), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="`jaxrlhf COMMAND --help` tells more")
    command = parser.parse_args(sys.argv[1:2]).command
    return cli.run_command(modules[command].main, sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())

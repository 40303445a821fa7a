"""What several benchmarks need. It imports only the standard library."""

import argparse
import gzip
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GIB = 1 << 30

Figures = dict[str, Any]


class Trial(argparse.Action):
    """The action of an option that changes the work. A run that has such an option is not stored."""

    def __init__(self, *arguments: Any, help: str, **options: Any) -> None:
        super().__init__(*arguments, help=f"{help} (the figures are then not stored)", **options)

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, True if self.nargs == 0 else values)
        namespace.store = False


def add_changes(parser: argparse.ArgumentParser) -> None:
    """Adds `--set`, whose values `overrides` makes into those of `load_config`."""
    parser.add_argument("--set", action=Trial, nargs="+", default=[], metavar="FIELD=VALUE", help="change the config")


def overrides(changes: Iterable[str]) -> list[str]:
    return [f"--config.{change}" for change in changes]


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new interpreter, which has its own peak memory and its own JAX settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_rows(file: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file, which may be compressed with gzip."""
    opened = gzip.open if file.suffix == ".gz" else open
    with opened(file, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def mean_with_error(values: Iterable[float]) -> Figures:
    """The mean and its standard error, which is None for a single value."""
    numbers = [float(value) for value in values]
    error = statistics.stdev(numbers) / len(numbers) ** 0.5 if len(numbers) > 1 else None
    return {"mean": statistics.mean(numbers), "error": error}

"""Runs a shipped config, and gives its held-out figures before and after. A case is NAME, or NAME:SEED."""

import argparse
import dataclasses
import re
from pathlib import Path

import jaxrlhf
from benchmarks.common import Figures, add_changes, overrides, read_rows
from jaxrlhf import config
from jaxrlhf.config.loading import load_config

CASES = ["ppo", "ppo:1", "ppo:2", "grpo", "agent", "sdk_agent", "mix", "distill"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "copies of GSM8K's splits, in JSON Lines (default: the Hub's)"
    parser.add_argument("--gsm8k", type=Path, nargs=2, metavar=("TRAIN", "TEST"), help=meaning)
    add_changes(parser)


def from_copy(source: config.Source, file: Path) -> config.Source:
    """A source of GSM8K takes its rows from the file, up to the end of its slice. Any other stays as it is."""
    if source.path != "openai/gsm8k":
        return source
    end = re.search(r"\[:(\d+)\]", source.split)
    rows = read_rows(file)[: int(end[1]) if end else None]
    return dataclasses.replace(source, path=rows, name=None, split=None)


def held_out(run_dir: str | Path) -> Figures:
    """Each metric of a run's first and last evaluation, with its standard error if it has one."""
    lines = jaxrlhf.read_metrics(run_dir)
    return {"before": _evaluation(lines[0], "initial/"), "after": _evaluation(lines[-1], "eval/")}


def _evaluation(line: Figures, prefix: str) -> Figures:
    names = [name for name in line if name.startswith(prefix) and not name.endswith("_stderr")]
    return {name.removeprefix(prefix): {"mean": line[name], "error": line.get(f"{name}_stderr")} for name in names}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    name, _, seed = case.partition(":")
    settings = load_config(name, overrides(options.set))
    settings = dataclasses.replace(settings, run_dir=str(folder), seed=int(seed or settings.seed))
    if options.gsm8k:
        train, test = options.gsm8k
        data = [from_copy(source, train) for source in settings.data]
        eval_data = [from_copy(source, test) for source in settings.eval_data]
        settings = dataclasses.replace(settings, data=data, eval_data=eval_data)
    jaxrlhf.run(settings)
    return held_out(folder)

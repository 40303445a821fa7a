"""Runs the stages of scripts/three_stages.sh, and gives each one's held-out figures before and after."""

import argparse
import os
from pathlib import Path

import jaxrlhf
from benchmarks.common import Figures
from benchmarks.learning.shipped import held_out
from jaxrlhf.config.loading import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="keep the runs in this folder, and go on from any that are there")


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    os.chdir(options.folder or folder)  # Each config finds the earlier stages' exports by a relative path.
    figures = {}
    for stage in ("sft", "reward", "ppo"):
        settings = load_config(f"recipe_{stage}")
        jaxrlhf.run(settings)
        figures[stage] = held_out(settings.run_dir)
    return figures

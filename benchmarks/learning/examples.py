"""Runs a script of examples/, and gives its first and last `eval/reward`. A case is the script's name."""

import argparse
import importlib
from pathlib import Path

import jaxrlhf
from benchmarks.common import Figures

CASES = ["grpo_by_hand", "rejection_sampling", "online_dpo", "per_turn_rewards", "self_play"]


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    importlib.import_module(f"examples.{case}").main(run_dir=str(folder))
    lines = jaxrlhf.read_metrics(folder)
    return {"steps": lines[-1]["step"], "before": lines[0]["eval/reward"], "after": lines[-1]["eval/reward"]}

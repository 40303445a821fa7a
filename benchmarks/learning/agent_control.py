"""The agent quick start with the rooms withheld from the tool's results. Nothing should be learnt."""

import argparse
import dataclasses
import functools
import re
from pathlib import Path

import jaxrlhf
from benchmarks.common import Figures
from benchmarks.learning.shipped import held_out
from jaxrlhf.config.loading import load_config


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    shipped = load_config("agent")
    [look_up] = shipped.rollout.tools

    @functools.wraps(look_up)
    def withholding(name: str) -> str:
        return re.sub(r"\d+", "withheld", look_up(name))

    rollout = dataclasses.replace(shipped.rollout, tools=[withholding])
    jaxrlhf.run(dataclasses.replace(shipped, run_dir=str(folder), rollout=rollout))
    return held_out(folder)

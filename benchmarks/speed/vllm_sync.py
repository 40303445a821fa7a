"""Times a sync of distilgpt2's 82M weights to vLLM, with its probes, for each transfer and for another checkout.

Each is a short GRPO run in a process of its own, with a server of its own. The other checkout runs with its defaults.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common import ROOT, Figures, read_rows
from benchmarks.records import commit_of

_STEPS = 10
_RUN = """
import sys
import jaxrlhf
from jaxrlhf import config

def length(completions):
    return [len(text) for text in completions]

jaxrlhf.run(config.GRPO(
    sys.argv[1],
    steps={steps},
    actor=config.Model("distilbert/distilgpt2"),
    data=[config.Source([{{"text": f"Film number {{number}} was"}} for number in range(64)])],
    rewards=[config.RewardFunction(length)],
    rollout=config.Rollout(
        2, samples_per_prompt=2, max_prompt_tokens=32, max_new_tokens=16, engine=config.VLLM(sys.argv[2], **{options})
    ),
    kl=config.KL(0.0),
))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm-python", required=True, help="the Python of an environment that has vLLM")
    parser.add_argument("--baseline", type=Path, help="another git checkout of this project, to time beside this one")


def sync_seconds(checkout: Path, python: str, folder: Path, **options: str) -> Figures:
    """Of the syncs after the first two steps, which start the server and compile."""
    folder.mkdir()
    script = folder / "run.py"
    script.write_text(_RUN.format(steps=_STEPS, options=options))
    command = [sys.executable, script, folder / "run", python]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, cwd=folder, check=True, stdout=sys.stderr)
    seconds = [line["time/sync"] for line in read_rows(folder / "run/metrics.jsonl") if line["step"] > 2]
    return {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    python = os.path.abspath(options.vllm_python)  # Not resolved, as an environment's Python is a link.
    query = [python, "-c", "import importlib.metadata as m; print(m.version(m.packages_distributions()['vllm'][0]))"]
    figures: Figures = {"vllm": subprocess.check_output(query, text=True).strip()}
    if options.baseline:
        commit = commit_of(options.baseline)
        if commit is None:
            raise SystemExit(f"{options.baseline} is not a git checkout, so it has no commit to be named by.")
        figures["baseline"] = {"commit": commit} | sync_seconds(options.baseline.resolve(), python, folder / "baseline")
    for transfer in ("socket", "files"):
        figures[transfer] = sync_seconds(ROOT, python, folder / transfer, transfer=transfer)
    return figures

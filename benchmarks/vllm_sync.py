"""Times a sync of distilgpt2's 82M weights to vLLM, with its probes, for each transfer and for another checkout.

    python benchmarks/vllm_sync.py VLLM_PYTHON [OTHER_CHECKOUT]

Each is a short GRPO run in a process of its own, with a server of its own. The other checkout runs with its defaults.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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


def sync_seconds(checkout: Path, python: str, **options: str) -> list[float]:
    """After the first two steps, which start the server and compile."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "run.py")
        script.write_text(_RUN.format(steps=_STEPS, options=options))
        command = [sys.executable, script, f"{folder}/run", python]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True, stdout=sys.stderr)
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    return [line["time/sync"] for line in lines if line["step"] > 2]


def main(python: str, other: str | None = None) -> None:
    here = Path(__file__).resolve().parents[1]
    found = {"The other checkout": sync_seconds(Path(other).resolve(), python)} if other else {}
    found |= {f'`"{name}"`': sync_seconds(here, python, transfer=name) for name in ("socket", "files")}
    print("| | Median | Least | Most |\n|---|---|---|---|")
    for name, seconds in found.items():
        print(f"| {name} | {statistics.median(seconds):.2f} s | {min(seconds):.2f} s | {max(seconds):.2f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])

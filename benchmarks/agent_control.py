"""The agent quick start with the rooms withheld from the tool's results. Nothing should be learnt.

python benchmarks/agent_control.py OUT
"""

import dataclasses
import functools
import re
import sys

import jaxrlhf
from jaxrlhf.config.loading import load_config


def main(out: str) -> None:
    shipped = load_config("agent")
    [look_up] = shipped.rollout.tools

    @functools.wraps(look_up)
    def withholding(name: str) -> str:
        return re.sub(r"\d+", "withheld", look_up(name))

    rollout = dataclasses.replace(shipped.rollout, tools=[withholding])
    jaxrlhf.run(dataclasses.replace(shipped, run_dir=out, rollout=rollout))
    lines = jaxrlhf.read_metrics(out)
    print(f"Held-out success: {lines[0]['initial/reward']:.0%} to {lines[-1]['eval/reward']:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The checks by name, and one check's own process: `python -m benchmarks.gpu.checks NAME FOLDER gpu|toy`.

A check is a function of a folder and `toy`, in the module that its entry names. It gives its figures, or raises.
"""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.gpu.outcomes import Failed, Skipped

# These mostly compile, and need little of the card.
SIDE_BY_SIDE = {
    "plan": "memory.plan",
    "ppo_and_resume": "learning.ppo_and_resume",
    "grpo": "learning.grpo",
    "experts": "learning.experts",
    "hybrid": "learning.hybrid",
    "offloading": "learning.offloading",
    "same_samples": "exactness.same_samples",
    "distill": "learning.distill",
    "sft": "learning.sft",
    "reward": "learning.reward",
    "dpo": "learning.dpo",
}
# These are timed, or need what came before.
ALONE = {
    "kernels": "kernels.compare",
    "ppo_against_plain": "speed.against_plain",
    "speed_0.5b": "speed.small",
    "plan_against_memory": "memory.compare",
    "speed_1.5b": "speed.large",
    "vllm_sleep": "serving.sleep",
    "vllm_nccl": "serving.nccl",
}

if __name__ == "__main__":
    name, folder, mode = sys.argv[1:]
    module, _, function = (SIDE_BY_SIDE | ALONE)[name].rpartition(".")
    check = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)
    try:
        result = {"status": "passed", "figures": check(Path(folder), mode == "toy")}
    except Failed as failure:
        result = {"status": "failed", "reason": failure.reason, "figures": failure.figures}
    except Skipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    Path(folder, f"{name}.json").write_text(json.dumps(result))

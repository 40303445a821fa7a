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
    "plan": "gpu.memory.plan",
    "ppo_and_resume": "gpu.learning.ppo_and_resume",
    "grpo": "gpu.learning.grpo",
    "experts": "gpu.learning.experts",
    "hybrid": "gpu.learning.hybrid",
    "offloading": "gpu.learning.offloading",
    "same_samples": "gpu.exactness.same_samples",
    "distill": "gpu.learning.distill",
    "sft": "gpu.learning.sft",
    "reward": "gpu.learning.reward",
    "dpo": "gpu.learning.dpo",
}
# These are timed, or need what came before.
ALONE = {
    "kernels": "kernel_check.compare",
    "ppo_against_plain": "gpu.speed.against_plain",
    "speed_0.5b": "gpu.speed.small",
    "plan_against_memory": "gpu.memory.compare",
    "speed_1.5b": "gpu.speed.large",
    "vllm_sleep": "gpu.serving.sleep",
    "vllm_nccl": "gpu.serving.nccl",
}

if __name__ == "__main__":
    name, folder, mode = sys.argv[1:]
    module, _, function = (SIDE_BY_SIDE | ALONE)[name].rpartition(".")
    check = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    try:
        result = {"status": "passed", "figures": check(Path(folder), mode == "toy")}
    except Failed as failure:
        result = {"status": "failed", "reason": failure.reason, "figures": failure.figures}
    except Skipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    Path(folder, f"{name}.json").write_text(json.dumps(result))

"""What `plan` says of the benchmark's smaller workload, against the memory that it really used."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks.common import Figures
from benchmarks.comparison.workloads import Workloads
from benchmarks.gpu.outcomes import Skipped, require
from jaxrlhf.runtime.chips import GPUS

_WORKLOAD = "gpu_0.5b"
_LEAST, _MOST = 0.75, 1.1  # Of used over planned. A plan that is too low does the greater harm.
_CONFIG = """from pathlib import Path
from benchmarks.comparison.job import Job
from benchmarks.comparison.settings import to_config
def get_config():
    return to_config(Job.load(Path(__file__).with_name("job.json")), steps=3)
"""


def plan(folder: Path, toy: bool) -> Figures:
    card = jax.local_devices()[0].device_kind
    kind = "h100" if toy else next((name for name, chip in GPUS.items() if card in chip.device_kinds), None)
    if kind is None:
        raise Skipped(f"`plan` does not know the {card}.")
    if not any(any(importlib.metadata.distributions(name=f"jax-cuda{major}-plugin")) for major in (12, 13)):
        raise Skipped("The GPU compiler is not installed.")
    # The benchmark finds its models there, and need not make them again.
    Workloads(folder / "speed/models", {}, tiny=toy).job(_WORKLOAD).save(folder / "job.json")
    (folder / "planned.py").write_text(_CONFIG)
    options = ["--config", str(folder / "planned.py"), "--topology", f"{kind}-1", "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-m", "jaxrlhf.plan", *options]))


def compare(folder: Path, toy: bool) -> Figures:
    if toy:
        raise Skipped("A CPU does not tell how much of its memory JAX has used.")
    files = (folder / "plan.json", folder / "speed_0.5b.json")
    results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    if any(result.get("status") != "passed" for result in results):
        raise Skipped("It needs the results of the checks plan and speed_0.5b.")
    planned, run = (result["figures"] for result in results)
    used, least_seconds = run["peak_bytes"], planned["step_seconds_lower_bound"]
    figures = {"planned_bytes": planned["peak_bytes_per_chip"], "used_bytes": used}
    figures |= {"step_seconds_lower_bound": least_seconds, "step_seconds": run["timed_steps"][-1]["seconds"]}
    ratio = used / planned["peak_bytes_per_chip"]
    require(_LEAST <= ratio <= _MOST, f"The run used {ratio:.2f} times the planned memory.", figures)
    return require(least_seconds <= figures["step_seconds"], "A step was faster than its lower bound.", figures)

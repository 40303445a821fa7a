"""scripts/check_gpu.sh, at toy size on a CPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu import memory
from benchmarks.gpu.outcomes import Failed
from tests.commands import SCRIPT, check_gpu


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_check_that_a_cpu_can_make_passes(tmp_path):
    status, checks = check_gpu(tmp_path)
    others = {name for name, result in checks.items() if result["status"] != "passed"}
    assert status == 0 and len(checks) == 18, checks
    assert others <= {"plan", "plan_against_memory", "vllm_sleep", "vllm_nccl"}, checks
    assert checks["ppo_against_plain"]["figures"]["kernel_error"] < 0.05
    assert checks["speed_1.5b"]["figures"]["update_mfu"] > 0
    for name in ("speed_0.5b", "speed_1.5b"):
        steps = checks[name]["figures"]["timed_steps"]
        assert [(step["tokens"] - sum(step["lengths"]), step["compilations"]) for step in steps] == [(4 * 8, 0)] * 2


@pytest.mark.slow
def test_the_tpu_check_compares_and_times_each_kernel(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "JAX_NUM_CPU_DEVICES": "1"}
    command = [SCRIPT.with_name("check_tpu.sh"), "--out", tmp_path / "result.json"]
    assert "finds no TPU" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    subprocess.run([*command, "--toy"], env=environment, check=True)
    kernels = json.loads((tmp_path / "result.json").read_text())["figures"]["kernels"]
    assert [name.partition(",")[0] for name in kernels] == ["attention", "paged", "experts"]
    assert all(x["kernel_ms"] > 0 and x["plain_ms"] > 0 and x["difference"] < 0.05 for x in kernels.values())


def test_it_goes_on_past_a_failure(tmp_path):
    status, checks = check_gpu(tmp_path, "--only", "sft", "speed_0.5b", "--seconds", "0")
    assert status == 1 and [result["reason"] for result in checks.values()] == ["The time was up."] * 2


def test_without_a_gpu_it_does_not_pass_for_one(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([SCRIPT], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "finds no GPU" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("used", "seconds", "reason"), [(100, 3, None), (120, 3, "1.20 times"), (60, 3, "0.60 times"), (100, 1, "faster")]
)
def test_a_plan_is_held_to_what_the_run_used(tmp_path, used, seconds, reason):
    planned = {"peak_bytes_per_chip": 100, "step_seconds_lower_bound": 2}
    measured = {"peak_bytes": used, "timed_steps": [{"seconds": seconds}]}
    for name, figures in (("plan", planned), ("speed_0.5b", measured)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"status": "passed", "figures": figures}))
    if reason:
        with pytest.raises(Failed, match=reason):
            memory.compare(tmp_path, toy=False)
    else:
        assert memory.compare(tmp_path, toy=False)["used_bytes"] == 100

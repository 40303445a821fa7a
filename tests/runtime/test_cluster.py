"""What a process makes of the machine that it starts on."""

import jax
import pytest

from jaxrlhf.runtime.attached import warn_of_mixed_cuda
from jaxrlhf.runtime.cluster import join_cluster


@pytest.mark.parametrize(
    ("tasks", "node", "task", "visible", "more", "expected"),
    [
        ("1(x2)", 1, 0, 8, {}, list(range(8))),
        ("8(x2)", 1, 5, 8, {}, [5]),
        ("1(x2),2", 2, 1, 8, {}, [4, 5, 6, 7]),
        ("8(x2)", 0, 5, 1, {}, [0]),
        ("2(x2)", 0, 1, 4, {"SLURM_GPUS_PER_TASK": "4"}, [0, 1, 2, 3]),
        ("1(x2)", 0, 0, 8, {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        ("2", 0, 1, 0, {}, None),
    ],
)
def test_a_nodes_gpus_are_divided_among_its_slurm_tasks(monkeypatch, tasks, node, task, visible, more, expected):
    variables = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": 2, "SLURM_STEP_TASKS_PER_NODE": tasks}
    variables |= {"SLURM_NODEID": node, "SLURM_LOCALID": task, "CUDA_VISIBLE_DEVICES": ",".join("01234567"[:visible])}
    for name, value in (variables | more).items():
        monkeypatch.setenv(name, str(value))
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    join_cluster(None, None, None, 1)
    assert [options.get("local_device_ids") for options in calls] == [expected]


@pytest.mark.parametrize("nccls", [["cu12"], ["cu12", "cu13"]])
def test_two_nccls_in_one_environment_get_a_warning(tmp_path, monkeypatch, log_lines, nccls):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    for name in ("jax_cuda12_plugin", *(f"nvidia_nccl_{cuda}" for cuda in nccls)):
        (tmp_path / f"{name}-1.dist-info").mkdir()
    warn_of_mixed_cuda()
    assert len(log_lines) == len(nccls) - 1

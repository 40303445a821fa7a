"""What a process makes of the machine that it starts on."""

import jax
import pytest

from jaxrlhf import UserError
from jaxrlhf.runtime import cluster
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
    variables |= {"SLURM_JOB_ID": 0, "SLURM_PROCID": node}
    variables |= {"SLURM_NODEID": node, "SLURM_LOCALID": task, "CUDA_VISIBLE_DEVICES": ",".join("01234567"[:visible])}
    for name, value in (variables | more).items():
        monkeypatch.setenv(name, str(value))
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    join_cluster(None, None, None, 1)
    assert [options.get("local_device_ids") for options in calls] == [expected]
    assert calls[0].get("coordinator_bind_address") == (None if node else "127.0.0.1:61440")


def test_the_coordinator_listens_only_on_the_address_given(monkeypatch):
    """Stands in for a machine with one network address, and a name that its hosts file gives to loopback."""
    own = {"10.0.0.1": ["10.0.0.1"], "node1": ["10.0.0.1"], "laptop": ["127.0.1.1"]}
    assert cluster._own_addresses("127.0.0.1") == ["127.0.0.1"]
    monkeypatch.setattr(cluster, "_own_addresses", lambda host: own.get(host, []))
    bound = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: bound.append(given["coordinator_bind_address"]))
    for address in ("10.0.0.1:1234", "node1:1234"):
        join_cluster(address, 2, 0, 1)
    for address, cause in (("gateway:1234", "not an address of this"), ("laptop:1234", "other hosts cannot reach")):
        with pytest.raises(UserError, match=f"{cause}.*JAX_COORDINATOR_BIND_ADDRESS"):
            join_cluster(address, 2, 0, 1)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.1:99")
    join_cluster("gateway:1234", 2, 0, 1)
    assert bound == ["10.0.0.1:1234", "node1:1234", "10.0.0.1:99"]


@pytest.mark.parametrize("nccls", [["cu12"], ["cu12", "cu13"]])
def test_two_nccls_in_one_environment_get_a_warning(tmp_path, monkeypatch, log_lines, nccls):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    for name in ("jax_cuda12_plugin", *(f"nvidia_nccl_{cuda}" for cuda in nccls)):
        (tmp_path / f"{name}-1.dist-info").mkdir()
    warn_of_mixed_cuda()
    assert len(log_lines) == len(nccls) - 1

"""Joins the other hosts of a run. A cluster that was asked for and cannot be reached is an error."""

import contextlib
import importlib.util
import ipaddress
import os
import re
import socket
import time
from typing import Any

import jax
from jax._src.clusters import ClusterEnv

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.runtime.attached import has_tpu_devices, visible_gpus


def join_cluster(coordinator: str | None, processes: int | None, index: int | None, timeout: int) -> None:
    """Joins the cluster that is named, or else that of a TPU pod or of `srun`. Without one, does nothing."""
    given = [value is not None for value in (coordinator, processes, index)]
    if any(given) and not all(given):
        raise UserError("--coordinator, --num-processes and --process-id go together. Give all three, or none.")
    if jax.distributed.is_initialized() or not (any(given) or _is_slurm_step() or _is_tpu_machine()):
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    try:
        if coordinator is not None and processes is not None and index is not None:
            options = _named_cluster(coordinator, processes, index, timeout)
        else:
            options = _detected_cluster(timeout)
        if options["process_id"] == 0 and options["coordinator_address"]:
            options["coordinator_bind_address"] = _bind_address(options["coordinator_address"])
        # A host that ends with an error of its own waits only briefly for the others, which then end too.
        jax.distributed.initialize(initialization_timeout=timeout, shutdown_timeout_seconds=60, **options)
    except (UserError, RunError):
        raise
    except (RuntimeError, ValueError, OSError) as error:
        raise RunError(f"Cannot join the other hosts: {error}") from error


def _named_cluster(coordinator: str, processes: int, index: int, timeout: int) -> dict[str, Any]:
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
    if not 0 <= index < processes:
        raise UserError(f"--process-id must be at least 0 and below --num-processes ({processes}), not {index}.")
    deadline = time.monotonic() + timeout
    while index > 0:  # JAX would wait too, but then abort the process.
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunError(f"The coordinator {coordinator} did not answer within {timeout} s: {error}") from error
            time.sleep(0.5)
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _detected_cluster(timeout: int) -> dict[str, Any]:
    """As `jax.distributed.initialize` finds it, which has no public way to tell the address before it listens."""
    named = os.environ.get("JAX_COORDINATOR_ADDRESS")
    address, _, index, _ = ClusterEnv.auto_detect_unset_distributed_params(named, None, None, None, None, timeout)
    options: dict[str, Any] = {"coordinator_address": address, "process_id": index}
    if _is_slurm_step() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        options["local_device_ids"] = _gpus_of_slurm_task()
    return options


def _bind_address(coordinator: str) -> str:
    """The coordinator has no authentication, and by JAX's default it listens on every interface."""
    chosen = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if chosen:
        return chosen
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    advice = f"Set JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:{port}, with this machine's address on the hosts' network."
    own = _own_addresses(host)
    if not own:
        raise UserError(f"Process 0 cannot listen on {host}, which is not an address of this machine. {advice}")
    is_one_machine = host in ("localhost", *own) or os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    if all(ipaddress.ip_address(address).is_loopback for address in own) and not is_one_machine:
        raise UserError(f"On this machine {host} stands for {own[0]}, which other hosts cannot reach. {advice}")
    return coordinator


def _own_addresses(host: str) -> list[str]:
    """Those of the host's addresses on which this machine can listen."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    own = []
    for family, _, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind(address)
            own.append(str(address[0]))
    return own


def _is_slurm_step() -> bool:
    return "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", "1")) > 1


def _gpus_of_slurm_task() -> list[int] | None:
    """Divides a node's GPUs among its tasks. JAX would give each task one, and leave the rest idle."""
    visible = len(visible_gpus())
    if not visible:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # Such as "2(x3),1".
    tasks_by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    tasks = tasks_by_node[int(os.environ["SLURM_NODEID"])]
    if "SLURM_GPUS_PER_TASK" in os.environ or visible < tasks:  # Slurm shows the task only its own.
        return list(range(visible))
    share = visible // tasks
    task = int(os.environ["SLURM_LOCALID"])
    if visible % tasks and task == 0:
        logger.warning(f"{tasks} tasks do not divide this node's {visible} GPUs, so {visible % tasks} stay idle.")
    return list(range(task * share, (task + 1) * share))


def _is_tpu_machine() -> bool:
    """Whether this is a TPU machine that should look for its pod. It does not ask the network."""
    wants_tpu = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    if not (wants_tpu and has_tpu_devices() and importlib.util.find_spec("libtpu")):
        return False
    # Notebooks and Kubernetes set this, and list the hosts themselves.
    return "TPU_SKIP_MDS_QUERY" not in os.environ or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")

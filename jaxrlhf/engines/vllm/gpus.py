"""Divides a machine's GPUs between JAX and the vLLM servers that a run starts."""

import os
import re
from dataclasses import dataclass

import jax
from jax._src import xla_bridge

from jaxrlhf import config
from jaxrlhf.config.policy import Policy
from jaxrlhf.errors import UserError
from jaxrlhf.runtime.attached import visible_gpus

USABLE_SHARE = 0.9  # The rest is for CUDA itself, and for the buffers of collectives.
_SHARE_BESIDE_JAX = 0.3
_SHARE_IN_TURNS = 0.6  # JAX keeps its weights and optimisers on the card.
_JAX_DEFAULT_SHARE = 0.75
_JAX_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_RETURNS_MEMORY = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass(frozen=True)
class Division:
    servers: list[list[str]]  # Each server's GPUs, as CUDA_VISIBLE_DEVICES names them. None on a machine without any.
    vllm_share: float
    jax_gpus: list[int] | None = None  # None: all.
    jax_share: float | None = None  # None: its default.


def divide(engine: config.VLLM, visible: list[str]) -> Division:
    size = engine.tensor_parallel
    needed = engine.tensor_parallel * engine.data_parallel
    if not visible and engine.gpus is None:
        return Division([[]] * engine.data_parallel, 0)
    chosen = list(range(needed) if engine.gpus is None else engine.gpus)
    if max(chosen) >= len(visible):
        raise UserError(f"rollout.engine needs GPU {max(chosen)}, counted from 0, but {len(visible)} are visible.")
    servers = [[visible[gpu] for gpu in chosen[start : start + size]] for start in range(0, needed, size)]
    others = [gpu for gpu in range(len(visible)) if gpu not in chosen]
    if engine.gpus is not None and others:
        if engine.sleep:
            raise UserError("VLLM.sleep is for GPUs that JAX uses too, and VLLM.gpus gives vLLM its own.")
        return Division(servers, engine.memory_share or USABLE_SHARE, jax_gpus=others)
    share = engine.memory_share or (_SHARE_IN_TURNS if engine.sleep else _SHARE_BESIDE_JAX)
    if share >= USABLE_SHARE:
        raise UserError(f"VLLM.memory_share is {share}, which leaves JAX nothing on the GPUs that the two share.")
    return Division(servers, share, jax_share=USABLE_SHARE if engine.sleep else round(USABLE_SHARE - share, 4))


def nccl_needs(engine: config.VLLM, platform: str) -> str | None:
    """What a run with these options lacks to send weights by NCCL."""
    if engine.transfer not in ("auto", "nccl"):
        return "to be named"
    if platform != "gpu" or not (engine.urls or divide(engine, visible_gpus()).jax_gpus):
        return "a trainer on GPUs, and other GPUs for vLLM"
    # A failed test may leave a user's server stuck, and another environment may have another version of NCCL.
    if engine.transfer == "auto" and (engine.urls or engine.python):
        return "to be named, unless the run starts vLLM from its own environment"
    return None


def managed_engine(settings: config.Stage | Policy) -> config.VLLM | None:
    """The engine's options, if the run starts vLLM servers itself."""
    engine = settings.rollout.engine if isinstance(settings, config.Online | Policy) else None
    return engine if isinstance(engine, config.VLLM) and not engine.urls else None


def jax_share(division: Division | None) -> float:
    """The share of each of its GPUs that JAX will take."""
    for name in _JAX_SHARE_VARIABLES:
        given = os.environ.get(name)
        if given:
            if not (re.fullmatch(r"\d*\.?\d+", given) and float(given)):
                raise UserError(f"{name} must be a share of a GPU's memory, such as 0.9, not {given!r}.")
            return float(given)
    if division and division.jax_share:
        return division.jax_share
    return _JAX_DEFAULT_SHARE


def leave_room_for_vllm(settings: config.Stage | Policy) -> None:
    """Call it before JAX first looks for devices: it then takes most of every GPU that it sees."""
    engine = managed_engine(settings)
    if not engine:
        return
    division = divide(engine, visible_gpus())
    if division.jax_share and not any(name in os.environ for name in _JAX_SHARE_VARIABLES):
        os.environ[_JAX_SHARE_VARIABLES[0]] = str(division.jax_share)
    if division.jax_share and engine.sleep:
        _make_jax_return_memory()
    if division.jax_gpus:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # As on the servers.
        listed = ",".join(map(str, division.jax_gpus))
        jax.config.update("jax_cuda_visible_devices", listed)
        if jax.default_backend() == "gpu" and jax.local_device_count() > len(division.jax_gpus):
            raise UserError(f"JAX has started already, on vLLM's GPUs too. Set JAX_CUDA_VISIBLE_DEVICES={listed}.")


def _make_jax_return_memory() -> None:
    """Its usual allocator never gives any back."""
    for name, value in _RETURNS_MEMORY.items():
        is_too_late = name not in os.environ and xla_bridge.backends_are_initialized()
        if is_too_late or os.environ.setdefault(name, value).lower() != value:
            raise UserError(f"VLLM.sleep needs {name}={value} from before JAX starts.")

"""Training through vLLM: in turns on one GPU, and over NCCL on two. $VLLM_PYTHON names vLLM's environment."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax

from benchmarks.common import Figures
from benchmarks.gpu import learning
from benchmarks.gpu.outcomes import Skipped, require
from jaxrlhf import UserError, config
from jaxrlhf.engines.vllm import cuda
from jaxrlhf.engines.vllm.gpus import USABLE_SHARE
from jaxrlhf.engines.vllm.managed import require_vllm
from jaxrlhf.runtime.attached import visible_gpus

_BALLAST = 0.5  # Of the card. It fits only while vLLM sleeps, and vLLM wakes only if JAX has given it back.


def sleep(folder: Path, toy: bool) -> Figures:
    engine = config.VLLM(_python(), sleep=True)
    if toy:
        return learning.full_grpo(folder / "vllm_sleep", engine=engine)
    give_back = cuda.give_back_free_memory
    free_shares = []

    def after_a_large_update() -> None:
        if _free_share() > _BALLAST + 0.1:
            _fill_for_a_moment()
            give_back()
            free_shares.append(_free_share())
        give_back()

    with mock.patch.object(cuda, "give_back_free_memory", after_a_large_update):
        figures = learning.full_grpo(folder / "vllm_sleep", engine=engine)
    figures["free_shares"] = free_shares
    require(len(free_shares) >= learning.STEPS, "vLLM did not free the card for each update.", figures)
    return require(min(free_shares) > _BALLAST + 0.1, "JAX did not give its memory back.", figures)


def nccl(folder: Path, toy: bool) -> Figures:
    python = _python()
    if toy or len(visible_gpus()) < 2:
        raise Skipped("NCCL needs two GPUs.")
    return learning.full_grpo(folder / "vllm_nccl", engine=config.VLLM(python, gpus=[1], transfer="nccl", retries=0))


def _python() -> str:
    python = os.environ.get("VLLM_PYTHON", sys.executable)
    try:
        require_vllm(python)
    except UserError as error:
        raise Skipped("It needs vLLM, here or in the environment that VLLM_PYTHON names.") from error
    return python


def _fill_for_a_moment() -> None:
    card = jax.local_devices()[0].memory_stats()["bytes_limit"] / USABLE_SHARE
    jax.block_until_ready([jax.numpy.ones(1 << 30, "uint8") for _ in range(int(_BALLAST * card) >> 30)])


def _free_share() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.free,memory.total", "--format=csv,noheader,nounits"]
    free, total = subprocess.check_output([*query, "--id", visible_gpus()[0]], text=True).split(",")
    return float(free) / float(total)

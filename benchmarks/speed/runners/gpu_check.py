"""Checks the fused attention and one PPO step against the plain path, and measures the device's limits."""

import dataclasses
import json
import math
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jaxrlhf.models.mixers.kernels import check_kernel

import jaxrlhf
from benchmarks.speed.job import Job
from benchmarks.speed.recorder import Recorder, save_figures
from benchmarks.speed.settings import to_config
from jaxrlhf import config
from jaxrlhf.hf.folder import open_model
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.rollout.jax.sampler import Sampler
from jaxrlhf.runtime.context import Context
from jaxrlhf.tracking.throughput import measured_flops, peak_flops

_RELATIVE = 0.05  # Room for bfloat16's rounding.
# What is compared, with an absolute tolerance for what lies near 0.
_COMPARED = {
    "actor/grad_norm": 0.0,
    "actor/entropy": 0.0,
    "critic/grad_norm": 0.0,
    "critic/loss": 0.0,
    "reward/mean": 0.05,
    "sampler/logprob_gap": 0.02,
}


def run(job: Job, recorder: Recorder) -> None:
    device, a = jax.local_devices()[0], open_model(config.Model(job.model)).architecture
    kernel = "cudnn" if job.on_gpu else "splash"  # A CPU interprets splash attention, which is enough to try this.
    sizes = (a.num_heads // a.num_kv_heads, a.head_dim, jnp.dtype(job.dtype))
    kernel_error = check_kernel(kernel, Pattern.of(a, False), *sizes, device)
    fused, plain = _both_steps(job, kernel)
    compared = {name: (fused[name], plain[name]) for name in _COMPARED}
    for name, values in compared.items():
        if not math.isclose(*values, rel_tol=_RELATIVE, abs_tol=_COMPARED[name]):
            raise RuntimeError(f"A PPO step's {name} differs. With {kernel} and with plain attention: {compared}")
    figures = {"kernel": kernel, "kernel_error": kernel_error, "compared": compared, "device": device.device_kind}
    limits = {
        "device_rate": measured_flops(device),
        "rated": peak_flops(Context.on_devices(devices=[device]).mesh),
        "bandwidth": _bandwidth(1 << 30 if job.on_gpu else 1 << 24),
    }
    save_figures(job, figures | limits)


def _both_steps(job: Job, kernel: str) -> list[dict[str, Any]]:
    """The second step gets the first one's completions, or rounding would soon have it sample others."""
    poll, by_seed, lines = Sampler.poll, dict[int, Any](), []

    def sample_once(sampler: Sampler, version: int) -> Any:
        return {request: by_seed.setdefault(request.seed, result) for request, result in poll(sampler, version).items()}

    with mock.patch.object(Sampler, "poll", sample_once):
        for attention in (kernel, "plain"):
            folder = Path(job.folder) / "saved" / attention
            settings = to_config(dataclasses.replace(job, attention=attention, folder=str(folder)), steps=1)
            jaxrlhf.run(settings)
            lines.append(json.loads(Path(settings.run_dir, "metrics.jsonl").read_text()))
    return lines


def _bandwidth(count: int) -> float:
    """Bytes a second in a pass that only reads, as decoding mostly does."""
    values, total = jnp.ones((count >> 12, 1 << 12), jnp.float32), jax.jit(lambda values: values.sum(1))
    return values.nbytes / min(timeit.repeat(lambda: total(values).block_until_ready(), number=1, repeat=10))

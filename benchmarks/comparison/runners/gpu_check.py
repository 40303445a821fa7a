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

import jaxrlhf
from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder, save_figures
from benchmarks.comparison.settings import to_config
from jaxrlhf import config
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.hf.folder import open_model
from jaxrlhf.kernels.attention.choice import attention_trial, choose_attention
from jaxrlhf.kernels.proofs import PLAIN
from jaxrlhf.models.compute import attention_uses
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
    context, a = Context.on_devices(), open_model(config.Model(job.model)).architecture
    device, dtype, [use] = context.proof_device, jnp.dtype(job.dtype), attention_uses(a)
    # A CPU interprets splash attention, which is enough to try this.
    kernel = choose_attention("auto" if job.on_gpu else "splash", [use], dtype, context)
    if kernel == PLAIN:
        raise RuntimeError("No attention kernel runs here.")
    kernel_error = attention_trial(use, dtype, context.platform, 1200).difference(kernel, device)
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

    def sample_once(sampler: Sampler) -> Any:
        return {request: by_seed.setdefault(request.seed, result) for request, result in poll(sampler).items()}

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

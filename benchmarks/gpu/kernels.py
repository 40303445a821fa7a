"""Checks each kernel of this machine's GPU or TPU against its reference, and times both. It needs no network."""

import argparse
import functools
import importlib.metadata
import json
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import Figures
from benchmarks.gpu.outcomes import Failed, require
from jaxrlhf.kernels.attention.choice import AttentionUse, attention_trial
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.kernels.graphs import graph_difference
from jaxrlhf.kernels.grouped.choice import grouped_trial
from jaxrlhf.kernels.paged.choice import PagedUse, paged_trial
from jaxrlhf.kernels.proofs import PLAIN, Trial, difference, failure_of, tolerance
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import TPU, Platform

_DTYPE = jnp.dtype("bfloat16")
_ATTENTION = {
    "causal, heads of 128": AttentionUse(Pattern(), 4, 128),
    "sliding, heads of 64": AttentionUse(Pattern(window=40), 7, 64),
    "bidirectional, heads of 64": AttentionUse(Pattern(causal=False), 1, 64),
    "capped with sinks, heads of 256": AttentionUse(Pattern(softcap=30.0), 2, 256, has_sinks=True),
}
_PAGED = {
    "heads of 128": PagedUse(4, 128, None),
    "heads of 64": PagedUse(7, 64, None),
    "capped, heads of 256": PagedUse(2, 256, 30.0),
}


def trials(kernels: tuple[str, ...], platform: Platform, toy: bool) -> Iterator[tuple[str, str, Callable[[], Trial]]]:
    """Each with its name and its kernel's. Toy sizes are for the interpreter."""
    for kernel in (name for name in kernels if name in ("hopper", "cudnn", "splash")):
        for name, use in list(_ATTENTION.items())[: 1 if toy else None]:
            if kernel != "cudnn" or not use.has_sinks:
                make = functools.partial(attention_trial, use, _DTYPE, platform, 300 if toy else 4096)
                yield f"attention, {kernel}: {name}", kernel, make
    for kernel in (name for name in kernels if name in ("hopper", "tpu")):
        for name, use in list(_PAGED.items())[: 1 if toy else None]:
            yield (
                f"paged, {kernel}: {name}",
                kernel,
                functools.partial(paged_trial, use, _DTYPE, platform, 4 if toy else 256),
            )
    shape, loads = ((128, 64), (9, 0, 3)) if toy else ((1536, 2048), np.random.default_rng(0).poisson(256, 16))
    for kernel in (name for name in kernels if name in ("hopper", "megablox")):
        yield f"experts, {kernel}", kernel, functools.partial(grouped_trial, shape, _DTYPE, platform, loads)


def compare(folder: Path | None, toy: bool) -> Figures:
    context = Context.on_devices()
    device = context.proof_device
    platform = context.platform
    results: dict[str, dict[str, Any]] = {}

    def try_out(result: dict[str, Any], kernel: str, make: Callable[[], Trial]) -> float:
        trial = make()
        runs = {"kernel": trial.compiled(kernel, device), "plain": trial.compiled(PLAIN, device)}
        result["difference"] = difference(runs["kernel"](), runs["plain"]())
        for name, run in runs.items():
            result[f"{name}_ms"] = round(1e3 * min(timeit.repeat(run, number=1, repeat=1 if toy else 10)), 3)
        return result["difference"]

    for name, kernel, make in trials(TPU.kernels if toy else platform.kernels, platform, toy):
        result = results[name] = {}
        result["failure"] = failure_of(functools.partial(try_out, result, kernel, make), tolerance(_DTYPE, device))
        print(name, result, flush=True)
    if platform.has_graphs:
        paged = "hopper" if "hopper" in platform.kernels else PLAIN
        graph = functools.partial(graph_difference, context.mesh, paged, platform)
        results["a loop in a CUDA graph"] = {"failure": failure_of(graph, tolerance(_DTYPE, device))}
    failed = [name for name, result in results.items() if result["failure"]]
    figures = {"device": device.device_kind, "jax": importlib.metadata.version("jax"), "kernels": results}
    return require(not failed, f"It fails for: {'; '.join(failed)}.", figures)


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU.")
    return compare(folder, toy=False)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("scripts/check_tpu.sh", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tpu_check.json"), help="default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="run the TPU's kernels on a CPU, to try the check itself")
    options = parser.parse_args(arguments)
    if not options.toy and jax.default_backend() == "cpu":
        sys.exit("JAX finds no TPU. Install the extra [tpu], or try the check on a CPU with --toy.")
    try:
        result = {"status": "passed", "figures": compare(None, options.toy)}
    except Failed as failure:
        result = {"status": "failed", "reason": failure.reason, "figures": failure.figures}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    print(f"{result['status'].capitalize()}. The results are in {options.out}")
    return int(result["status"] == "failed")

"""A plan as JSON, and as text."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jaxrlhf.commands.planning.plans import Plan

_GIB = 1 << 30


def as_json(plan: Plan) -> dict[str, Any]:
    memory = plan.memory
    chip = plan.machine.chip
    programs = {
        name: {"calls": plan.calls[name], **dataclasses.asdict(work), "seconds_lower_bound": work.least_seconds(chip)}
        for name, work in plan.work.items()
    }
    return {
        "topology": str(plan.machine),
        "mesh": plan.mesh,
        "microbatch_tokens": plan.microbatch_tokens,
        "fits": plan.fits,
        "peak_bytes_per_chip": memory.peak,
        "limit_bytes_per_chip": memory.limit,
        "resident": memory.resident,
        "phases": memory.phases,
        "on_host": memory.on_host,
        "bytes_beside_vllm": memory.beside_vllm if plan.vllm else None,
        "vllm": plan.vllm._asdict() if plan.vllm else None,
        "programs": programs,
        "step_seconds_lower_bound": plan.least_step_seconds,
        "not_counted": plan.not_counted,
        "advice": plan.advice,
        "remedy": list(plan.remedy),
    }


def as_text(plan: Plan) -> str:
    memory = plan.memory
    sections = [
        _sizes("Always resident, GiB per chip", memory.resident),
        _sizes("In all, while each runs", memory.phases),
        _sizes("In host memory, GiB per chip", memory.on_host),
        _work(plan),
        _verdict(plan),
    ]
    texts = ["\n".join(lines) for lines in sections]
    return "\n\n".join(text for text in texts if text)


def _sizes(title: str, sizes: dict[str, int]) -> list[str]:
    return [title, *(f"  {name:28}{size / _GIB:8.2f}" for name, size in sizes.items())] if sizes else []


def _work(plan: Plan) -> Iterator[str]:
    if plan.work:
        counts = f"{'TFLOP':>11}{'GB moved':>11}{'GB collective':>15}{'launches':>12}{'host waits':>12}"
        yield f"{'One step, per chip':30}{'calls':>8}{counts}{'least s':>10}"
        for name, work in plan.work.items():
            counts = f"{work.flops / 1e12:11.2f}{work.bytes_moved / 1e9:11.1f}{work.collective_bytes / 1e9:15.1f}"
            counts += f"{work.launches:12,.0f}{work.host_waits:12,.0f}"
            yield f"  {name:28}{plan.calls[name]:8}{counts}{work.least_seconds(plan.machine.chip):10.2f}"
        yield (
            f"Lower bound on a step's time: {plan.least_step_seconds:.2f} s, at the chip's rated speeds and with "
            "lengths around 30% of their limits. A real step takes longer."
        )


def _verdict(plan: Plan) -> Iterator[str]:
    memory = plan.memory
    machine = plan.machine
    vllm = plan.vllm
    if vllm:
        yield (
            f"vLLM has {vllm.limit_bytes / _GIB:.2f} GiB on each of {vllm.cards} card(s): "
            f"{vllm.weight_bytes / _GIB:.2f} GiB of weights, and a cache of at most {vllm.cache_tokens:,} tokens."
        )
    if vllm and vllm.left_to_jax_bytes is not None:
        left = vllm.left_to_jax_bytes
        yield f"While vLLM generates, JAX needs {memory.beside_vllm / _GIB:.2f} of {left / _GIB:.2f} GiB."
        yield f"While vLLM sleeps, JAX needs {memory.peak / _GIB:.2f} of {memory.limit / _GIB:.2f} GiB."
    if memory.on_host:
        total = sum(memory.on_host.values()) * math.prod(plan.mesh.values())
        yield f"Offloading takes {total / _GIB:.2f} GiB of the hosts' memory in all."
    if machine.is_gpu:
        share = memory.limit / machine.chip.memory
        yield f"JAX has {share:.0%} of each of its cards. The variable XLA_CLIENT_MEM_FRACTION sets that share."
    yield f"Not counted: {'; '.join(plan.not_counted)}."
    axes = ", ".join(f"{name}={size}" for name, size in plan.mesh.items()).removeprefix("data=")
    yield f"Planned with '--config.mesh=Mesh({axes})' --config.microbatch_tokens={plan.microbatch_tokens}"
    need = f"{memory.peak / _GIB:.2f} of {memory.limit / _GIB:.2f} GiB per chip"
    if not memory.phases:
        need = f"at least {need}"
    yield f"It {'fits' if plan.fits else 'does not fit'} {machine}: {need}."

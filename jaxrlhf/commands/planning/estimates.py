"""What the compiler says of each program of a run."""

import dataclasses
import re
from typing import Any, NamedTuple

import jax

from jaxrlhf.algorithms.online import OnlineTrainer
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.commands.planning.absent import GPU_COMPILER_OPTIONS, absent_host_memory
from jaxrlhf.commands.planning.work import Counts, Work, count_work
from jaxrlhf.engines.jax.sampler import Sampler, SamplerPrograms
from jaxrlhf.errors import RunError
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.programs import Program

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
SMALL_DEPTHS = (2, 4)


class Estimate(NamedTuple):
    """The memory and the work of one program, on one chip."""

    working_bytes: int  # Beside the resident arrays.
    code_bytes: int
    work: Counts
    host_bytes: int = 0  # The working memory that it offloads to the host.


def sampler_of(trainer: Trainer) -> Sampler | None:
    engine = trainer.collector.engine if isinstance(trainer, OnlineTrainer) else None
    return engine if isinstance(engine, Sampler) else None


def estimate(trainer: Trainer, program: Program) -> Estimate:
    """Compiles a program, and gives its memory and work.

    Most programs scan over the layers, and compile as fast at any depth. Prefill and decoding repeat their code for
    each layer, so they are compiled at two small depths, and the figures are extrapolated linearly.
    """
    sampler = sampler_of(trainer)
    if not sampler or program not in (sampler.run.prefill, *sampler.run.decode.values()):
        return estimate_whole(program)
    decoding = sampler.decoding
    architecture = decoding.network.architecture
    few = max(SMALL_DEPTHS[0], *(layers[0] + 1 for _, layers in architecture.stacks.values()))
    more = few * SMALL_DEPTHS[1] // SMALL_DEPTHS[0]  # Both hold every kind of layer.
    if architecture.num_layers <= few + more:
        return estimate_whole(program)

    def at(depth: int) -> Estimate:
        shallow = dataclasses.replace(decoding, network=decoding.network.first_layers(depth))
        programs = SamplerPrograms.of(sampler.sizes._replace(decoding=shallow))
        own = programs.all[sampler.programs.index(program)]
        found = estimate_whole(own)
        return found._replace(working_bytes=found.working_bytes - bytes_per_device(own.transient))

    def extrapolated(low: Any, high: Any) -> Any:
        rise = high + low * -1  # `Work` has no subtraction.
        return low + rise * ((architecture.num_layers - few) / (more - few))

    low = at(few)
    high = at(more)
    working = max(round(extrapolated(low.working_bytes, high.working_bytes)), 0)
    code = max(round(extrapolated(low.code_bytes, high.code_bytes)), 0)
    work = Counts(Work, {name: extrapolated(low.work[name], high.work[name]) for name in high.work})
    return Estimate(bytes_per_device(program.transient) + working, code, work)


def estimate_whole(program: Program) -> Estimate:
    held = bytes_per_device(program.transient)
    if program.device.platform == "gpu":
        program.compiler_options |= GPU_COMPILER_OPTIONS
    try:
        with absent_host_memory():
            compiled = program.compiled
    except jax.errors.JaxRuntimeError as error:
        # The TPU compiler refuses a program that cannot fit even alone, and says how much it would take.
        used = re.search(r"(?:Used |requirement \(?|temporaries \()([\d.]+)([KMGT])", str(error))
        if not used:
            raise RunError(f"The compiler refuses the program {program.name!r}: {error}") from error
        others = bytes_per_device(program.inputs) if used[0].startswith("Used") else 0
        return Estimate(held + int(float(used[1]) * _UNITS[used[2]]) - others, 0, Counts(Work))
    memory = compiled.memory_analysis()
    text = compiled.as_text()
    assert memory and text
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = held + new_outputs + memory.temp_size_in_bytes
    needs_host = program.device.platform == "gpu" and not program.is_one_graph
    on_host = memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes + memory.host_temp_size_in_bytes
    return Estimate(working, memory.generated_code_size_in_bytes, count_work(text, needs_host=needs_host), on_host)

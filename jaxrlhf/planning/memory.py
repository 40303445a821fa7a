"""Compiles each program of a run, and adds up the memory that a chip needs while it runs."""

import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.planning.stand_ins import with_stand_ins
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.out_of_memory import place_of_program
from jaxrlhf.runtime.programs import Program
from jaxrlhf.runtime.tpus import parse_slice
from jaxrlhf.stages.loop import make_stage
from jaxrlhf.stages.stage import Stage

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan:
    """All sizes are bytes on one chip."""

    limit: int
    resident: dict[str, int]  # Weights, optimisers and compiled code, which are always there.
    phases: dict[str, int]  # The whole need while each program runs, the resident part included.
    advice: str

    @property
    def peak(self) -> int:
        return max([sum(self.resident.values()), *self.phases.values()])

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit


def absent_devices(topology: str) -> list[Any]:
    """The devices of a slice that is not attached. The TPU compiler can compile for them all the same."""
    from jax.experimental import topologies

    generation, name = parse_slice(topology)
    options = {"chip_config_name": "megacore"} if generation.is_3d else {}
    try:
        return topologies.get_topology_desc(name, "tpu", **options).devices
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(f"`plan` needs the TPU compiler: install jaxrlhf with the extra [tpu]. ({error})") from error


def describe_stage(settings: config.Stage, context: Context) -> Stage:
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = with_stand_ins(settings, Path(scratch), context)
        logging.disable(logging.WARNING)  # What is logged of the stand-ins would mislead.
        try:
            return make_stage(stand_in, context)
        finally:
            logging.disable(logging.NOTSET)


def resident_bytes(stage: Stage) -> dict[str, int]:
    resident: dict[str, int] = {}
    counted: set[Any] = set()
    for model in stage.models:
        own = {model.origin(name): shape for name, shape in model.network.frozen.items()}
        unshared = [shape for origin, shape in own.items() if origin not in counted]
        resident[f"{model.role} weights"] = bytes_per_device([model.network.trainable, unshared])
        counted.update(own)
    for learner in stage.learners.values():
        resident[f"{learner.model.role} optimiser"] = bytes_per_device(learner.shapes | {"weights": None})
    return resident


def make_plan(stage: Stage, limit: int) -> Plan:
    resident = resident_bytes(stage)
    if sum(resident.values()) > limit:
        advice = (
            "The weights and optimisers alone are too large, so nothing was compiled. Use a larger slice, lower "
            "mesh.data, train with `lora`, `quantize` the frozen models, or shorten the critic with critic.num_layers."
        )
        return Plan(limit, resident, {}, advice)
    working, code = {}, 0
    for number, program in enumerate(stage.programs, 1):
        logger.info(f"Compiling {number} of {len(stage.programs)}: {program.name}")
        working[program.name], size = _working_bytes(program)
        code += size
    resident["compiled programs"] = code
    phases = {name: sum(resident.values()) + size for name, size in working.items()}
    worst = max(phases, key=lambda name: phases[name])
    return Plan(limit, resident, phases, "" if phases[worst] <= limit else _advice(worst))


def _working_bytes(program: Program) -> tuple[int, int]:
    """What a program needs beside the resident arrays, and the size of its code."""
    try:
        memory = program.compiled.memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # The compiler refuses a program that cannot fit even alone, and says how much it would take.
        if not (used := re.search(r"(?:Used |requirement \(?|temporaries \()([\d.]+)([KMGT])", str(error))):
            raise RunError(f"The TPU compiler refuses the program {program.name!r}: {error}") from error
        others = bytes_per_device(program.inputs) if used[0].startswith("Used") else 0
        return bytes_per_device(program.transient) + int(float(used[1]) * _UNITS[used[2]]) - others, 0
    assert memory is not None
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = bytes_per_device(program.transient) + new_outputs + memory.temp_size_in_bytes
    return working, memory.generated_code_size_in_bytes


def _advice(program: str) -> str:
    if place_of_program(program) == "generation":
        settings = "lower rollout.engine.slots, raise rollout.engine.tensor, or lower rollout.max_new_tokens"
    elif program.endswith("gradient"):
        settings = "lower microbatch_tokens, set remat=True on the model, raise mesh.tensor, or train with `lora`"
    elif program.endswith(("update", "gradients")):
        settings = "lower mesh.data, or train with `lora`"
    else:
        settings = "lower microbatch_tokens, or raise mesh.tensor"
    return f"The largest need is in {program!r}: {settings}; or use a larger slice."

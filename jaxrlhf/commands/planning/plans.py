"""Plans a run for one machine, or finds the smallest that it fits."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxrlhf import config
from jaxrlhf.commands.planning.absent import absent_cudnn, absent_devices
from jaxrlhf.commands.planning.estimates import Estimate, estimate
from jaxrlhf.commands.planning.machines import GPUS_PER_HOST, Machine
from jaxrlhf.commands.planning.memory import Memory
from jaxrlhf.commands.planning.rehearsal import rehearse
from jaxrlhf.commands.planning.remedies import RESIDENT, VLLM, Obstacle, changes_to_try, find_remedy, work_of
from jaxrlhf.commands.planning.shares import VLLMMemory, jax_part, vllm_memory
from jaxrlhf.commands.planning.stand_ins import quietly, with_stand_ins
from jaxrlhf.commands.planning.work import CALL, Work
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.engines.vllm.gpus import managed_engine
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import axis_sizes, bytes_per_device
from jaxrlhf.runtime.programs import Program
from jaxrlhf.training.loop import make_trainer

_TENSOR_SIZES = (1, 2, 4, 8)  # Past eight, each layer's collectives would cross hosts.


@dataclass(frozen=True)
class Plan:
    machine: Machine
    mesh: dict[str, int]
    microbatch_tokens: int
    memory: Memory
    vllm: VLLMMemory | None
    calls: dict[str, int]  # Of each program in a step. Empty if the run does not fit.
    work: dict[str, Work]  # On one chip, in all those calls.
    not_counted: list[str]
    remedy: Sequence[str] = ()  # Command-line arguments with which it would fit.

    @property
    def fits(self) -> bool:
        return self.memory.fits and (self.vllm is None or (self.vllm.fits and self.vllm.leaves_room(self.memory)))

    @property
    def advice(self) -> str:
        if self.remedy:
            return f"It fits with {' '.join(self.remedy)}"
        if self.vllm and not self.vllm.fits:
            return (
                "vLLM's share of a card does not hold its weights and one sequence. Raise rollout.engine.memory_share "
                "or rollout.engine.tensor_parallel, or give it cards of its own with rollout.engine.gpus."
            )
        if self.vllm and self.memory.fits and not self.vllm.leaves_room(self.memory):
            return "JAX needs more than vLLM leaves it while it generates. Lower rollout.engine.memory_share."
        return self.memory.advice

    @property
    def least_step_seconds(self) -> float | None:
        """Programs run one after another, so their bounds add up."""
        return sum(work.least_seconds(self.machine.chip) for work in self.work.values()) if self.work else None


def make_plan(settings: config.Stage, machines: Sequence[Machine]) -> Plan:
    """For one machine, with the config's own settings. For several, the first that some mesh and microbatch fit."""
    with with_stand_ins(settings) as stand_in:
        if len(machines) > 1:
            return _smallest(stand_in, machines).finished()
        trial = _Trial(stand_in, machines[0])
        plan = trial.finished()
        return plan if plan.memory.fits else dataclasses.replace(plan, remedy=trial.remedy())


class _Trial:
    """A config on a machine. Its programs are compiled as they are asked for."""

    def __init__(self, settings: config.Stage, machine: Machine) -> None:
        self._settings = settings
        self._machine = machine
        own, limit = jax_part(settings, machine)
        devices = absent_devices(own)
        self.context = Context.on_devices(settings.mesh, settings.microbatch_tokens, devices, device_bytes=limit)
        self.context.is_planned = True
        with quietly():
            self._stage = make_trainer(settings, self.context)
        self._vllm = vllm_memory(settings, machine, self._stage.train_states["actor"].model.network)
        self._estimates: dict[str, Estimate] = {}

    def __str__(self) -> str:
        sizes = " x ".join(f"{name} {size}" for name, size in axis_sizes(self.context.mesh.shape).items())
        return f"{self._machine} ({sizes}, microbatches of {self.context.microbatch_tokens} tokens)"

    def obstacle(self, suspect: Obstacle | None) -> Obstacle | None:
        """The first thing found not to fit. To save compilations, programs like the suspect are tried first."""
        programs = self._stage.programs
        held = max(bytes_per_device(program.transient) for program in programs)
        if self._vllm and not (self._vllm.fits and self._vllm.leaves_room(self._memory())):
            return Obstacle(VLLM, self._memory().beside_vllm)
        least = sum(self._memory().resident.values()) + held
        if least > self.context.device_bytes:
            return Obstacle(RESIDENT, least)

        def likelihood(program: Program) -> tuple[bool, bool, int]:
            is_suspect = suspect is not None and work_of(program.name) == suspect.work
            return is_suspect, program.name.endswith("gradient"), bytes_per_device(program.transient)

        for program in sorted(programs, key=likelihood, reverse=True):
            self._compile(program.name)
            memory = self._memory()
            if not memory.fits:
                return Obstacle(str(memory.largest_program), memory.peak)
            if self._vllm and not self._vllm.leaves_room(memory):
                return Obstacle(program.name, memory.beside_vllm)
        return None

    def remedy(self) -> list[str]:
        def attempt(arguments: list[str], before: Obstacle) -> Obstacle | None:
            logger.info(f"There is no room for {before.name}. Trying {' '.join(arguments)}")
            try:
                trial = _Trial(apply_overrides(self._settings, arguments), self._machine)
            except UserError:  # Such as a mesh that the chips do not allow.
                return before
            return trial.obstacle(before)

        obstacle = self.obstacle(None)
        if obstacle is None:
            return []
        changes = list(changes_to_try(self._settings, self._stage))
        return find_remedy(obstacle, changes, attempt)

    def finished(self) -> Plan:
        names = [program.name for program in self._stage.programs]
        if self._estimates or self._memory().fits:
            for name in names:
                self._compile(name)
            self._estimates = {name: self._estimates[name] for name in names}
        memory = self._memory()
        mesh = axis_sizes(self.context.mesh.shape)
        tokens = self.context.microbatch_tokens
        calls, work = self._step() if memory.fits else ({}, {})
        return Plan(self._machine, mesh, tokens, memory, self._vllm, calls, work, list(self._not_counted()))

    def _memory(self) -> Memory:
        return Memory.of(self._stage, self._estimates, self.context.device_bytes)

    def _compile(self, name: str) -> None:
        if name in self._estimates:
            return
        programs = self._stage.programs
        program = next(each for each in programs if each.name == name)
        device = self.context.mesh.devices.flat[0]
        logger.info(f"Compiling {len(self._estimates) + 1} of {len(programs)}: {name}")
        with absent_cudnn(device.compute_capability) if self._machine.is_gpu else contextlib.nullcontext():
            self._estimates[name] = estimate(self._stage, program)

    def _step(self) -> tuple[dict[str, int], dict[str, Work]]:
        """The calls and the work of each program that runs in a step."""
        with quietly():
            uses = rehearse(self._stage, self._settings)
        calls: dict[str, int] = {}
        work: dict[str, Work] = {}
        for name, found in self._estimates.items():
            use = uses[name]
            if use[CALL]:
                calls[name] = math.ceil(use[CALL])
                work[name] = sum((each * use[part] for part, each in found.work.items()), Work())
        return calls, work

    def _not_counted(self) -> Iterator[str]:
        yield "fragmentation"
        if self._memory().on_host:
            yield "the time of copies to and from the host"
        if isinstance(self._settings, config.Online) and self._settings.widest_rollout.has_turns:
            yield "the time of tools, and of every turn after an episode's first"
        if any(model.network.compute.attention == "cudnn" for model in self._stage.models):
            yield "cuDNN's workspace"
        if self._machine.is_gpu:
            yield "the buffers and kernels of autotuning"
            yield "what CUDA and NCCL hold outside JAX's share"
        if isinstance(self._settings, config.Online) and isinstance(self._settings.rollout.engine, config.VLLM):
            yield "vLLM's activations and its time"
            yield "weights on their way to vLLM"


def _smallest(settings: config.Stage, machines: Sequence[Machine]) -> _Trial:
    """The first trial that fits or, if none does, the last one."""
    trial: _Trial | None = None
    obstacle: Obstacle | None = None
    for machine in machines:
        for mesh in _meshes(settings, machine):
            tokens = settings.microbatch_tokens
            for _ in range(3):
                trial = _Trial(dataclasses.replace(settings, mesh=mesh, microbatch_tokens=tokens), machine)
                obstacle = trial.obstacle(obstacle)
                if obstacle is None:
                    return trial
                logger.info(f"On {trial}, there is no room for: {obstacle.name}.")
                if not obstacle.is_a_pass:
                    break
                tokens = max(trial.context.microbatch_tokens // 2, 1)
    if trial is None:
        raise UserError(f"No usual size of {machines[0].kind} suits rollout.engine. Name one, such as {machines[3]}.")
    return trial


def _meshes(settings: config.Stage, machine: Machine) -> list[config.Mesh]:
    """The meshes to try: the config's own if it suits the machine, and then ever more tensor parallelism."""
    vllm = managed_engine(settings)
    if vllm and machine.is_gpu:  # Its servers must all be on the one host.
        needed = max(vllm.gpus) + 1 if vllm.gpus else vllm.tensor_parallel * vllm.data_parallel
        if not needed <= machine.size <= GPUS_PER_HOST:
            return []
    chips = jax_part(settings, machine)[0].chips
    own = settings.mesh
    engine = settings.rollout.engine if isinstance(settings, config.Online) else None
    sampler_tensor = engine.tensor if isinstance(engine, config.JaxSampler) and engine.tensor else chips
    kept = own.expert * own.sequence
    shapes = [(own.data, own.fsdp or chips // (own.data * kept * own.tensor), own.tensor)]
    shapes += [(1, chips // (kept * tensor), tensor) for tensor in _TENSOR_SIZES]
    return [
        dataclasses.replace(own, data=data, fsdp=fsdp, tensor=tensor)
        for data, fsdp, tensor in dict.fromkeys(shapes)
        if data * fsdp * kept * tensor == chips and chips % sampler_tensor == 0 and sampler_tensor % tensor == 0
    ]

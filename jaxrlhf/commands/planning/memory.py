"""Adds up the memory that a chip needs while each program of a run is running."""

from dataclasses import dataclass, field
from typing import Any

from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.commands.planning.estimates import Estimate
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.out_of_memory import place_of_program


@dataclass(frozen=True)
class Memory:
    """All sizes are bytes for one chip."""

    limit: int
    resident: dict[str, int]  # Weights, optimisers and compiled code, which are always there.
    phases: dict[str, int]  # The whole need while each program runs, the resident part included.
    on_host: dict[str, int] = field(default_factory=dict)  # What the chip has offloaded, at the most.

    @classmethod
    def of(cls, trainer: Trainer, estimates: dict[str, Estimate], limit: int) -> "Memory":
        resident = resident_bytes(trainer)
        if estimates:
            resident["compiled programs"] = sum(found.code_bytes for found in estimates.values())
        phases = {name: sum(resident.values()) + found.working_bytes for name, found in estimates.items()}
        on_host = {f"{state.model.role} optimiser": state.offloaded_bytes for state in trainer.train_states.values()}
        on_host["activations"] = max((found.host_bytes for found in estimates.values()), default=0)
        return cls(limit, resident, phases, {name: size for name, size in on_host.items() if size})

    @property
    def peak(self) -> int:
        return max([sum(self.resident.values()), *self.phases.values()])

    @property
    def beside_vllm(self) -> int:
        """The need while vLLM generates, which is when its weights are checked and its completions are scored."""
        then = [size for name, size in self.phases.items() if name.startswith(("probes", "perturbation", "reward"))]
        return max([sum(self.resident.values()), *then])

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit

    @property
    def largest_program(self) -> str | None:
        return max(self.phases, key=lambda name: self.phases[name], default=None)

    @property
    def advice(self) -> str:
        if self.fits:
            return ""
        program = self.largest_program
        if program is None:
            return (
                "The weights and optimisers alone are too large, so nothing was compiled. Use more chips, lower "
                "mesh.data, set optimizer.offload, train with `lora`, `quantize` the frozen models, or shorten the "
                "critic with critic.num_layers."
            )
        if place_of_program(program) == "generation":
            settings = "lower rollout.engine.slots or rollout.engine.cache_tokens, or raise rollout.engine.tensor"
        elif place_of_program(program) == "state":
            settings = "lower mesh.data, set optimizer.offload, or train with `lora`"
        elif program.endswith("gradient"):
            settings = "lower microbatch_tokens, set `remat`, raise mesh.sequence or mesh.tensor, or train with `lora`"
        else:
            settings = "lower microbatch_tokens, or raise mesh.sequence or mesh.tensor"
        return f"The largest need is in {program!r}: {settings}; or use more chips."


def resident_bytes(trainer: Trainer) -> dict[str, int]:
    resident: dict[str, int] = {}
    counted: set[Any] = set()
    for model in trainer.models:
        own = {model.origin(name): shape for name, shape in model.network.frozen.items()}
        unshared = [shape for origin, shape in own.items() if origin not in counted]
        resident[f"{model.role} weights"] = bytes_per_device([model.network.trainable, unshared])
        counted.update(own)
    for train_state in trainer.train_states.values():
        resident[f"{train_state.model.role} optimiser"] = train_state.optimizer_bytes
        if train_state.reference:
            resident["reference weights"] = bytes_per_device(train_state.shapes["reference"])
    return resident

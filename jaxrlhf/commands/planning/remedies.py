"""Finds settings with which a run fits a machine, among those that change only its memory and speed."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.runtime.out_of_memory import place_of_program

RESIDENT = "the weights and optimisers"
VLLM = "vLLM"
_SEQUENCE_SIZES = (2, 4, 8)
_WORTHWHILE = 0.99  # A change must bring the need below this share. A smaller gain may be the compiler's noise.

Overrides = dict[str, object]  # Values by path, such as "mesh.data".


class Obstacle(NamedTuple):
    name: str  # A program's name, `RESIDENT` or `VLLM`.
    need: int  # In bytes on a chip.

    @property
    def work(self) -> str:
        return work_of(self.name)

    @property
    def is_a_pass(self) -> bool:
        return self.name not in (RESIDENT, VLLM) and place_of_program(self.name) == "passes"


class Change(NamedTuple):
    overrides: Overrides
    may_help: Callable[[Obstacle], bool]


def work_of(program: str) -> str:
    """A program's name without its leading size, and so the same for all its sizes."""
    return re.sub(r"^\d+-\w+ ", "", program)


def changes_to_try(settings: config.Stage, trainer: Trainer) -> Iterator[Change]:
    """Changes that save memory. Those that are likely to cost the least time come first."""
    context = trainer.models[0].context
    models = [train_state.model for train_state in trainer.train_states.values()]
    free_fsdp: Overrides = {"mesh.fsdp": None} if settings.mesh.fsdp else {}

    def in_gradient(obstacle: Obstacle) -> bool:
        return obstacle.name.endswith("gradient")

    engine = settings.rollout.engine if isinstance(settings, config.Online) else None
    if isinstance(engine, config.JaxSampler):
        for name in ("cache_tokens", "slots", "tensor"):
            if getattr(engine, name):
                yield Change({f"rollout.engine.{name}": None}, lambda x: place_of_program(x.name) == "generation")
    for parts in (2, 4):
        yield Change({"microbatch_tokens": max(context.microbatch_tokens // parts, 1)}, lambda x: x.is_a_pass)
    if settings.mesh.data > 1:
        yield Change({"mesh.data": 1} | free_fsdp, lambda _: True)
    paths = [f"{model.role}.remat" for model in models if not model.network.compute.remat]
    if paths:
        yield Change(dict.fromkeys(paths, True), in_gradient)
    for size in _SEQUENCE_SIZES:
        if settings.mesh.sequence < size <= context.mesh.size:
            yield Change({"mesh.sequence": size} | free_fsdp, lambda x: x.is_a_pass)
    paths = [f"{model.role}.optimizer.offload" for model in models if not model.options.optimizer.offload]
    if paths:
        yield Change(dict.fromkeys(paths, True), lambda _: True)
    paths = [f"{model.role}.remat" for model in models if model.options.remat != "offload"]
    if paths:
        yield Change(dict.fromkeys(paths, "offload"), in_gradient)


def find_remedy(
    obstacle: Obstacle, changes: Sequence[Change], attempt: Callable[[list[str], Obstacle], Obstacle | None]
) -> list[str]:
    """The first change that is enough alone, or else several that each help and are enough together, or else none.

    `attempt` takes command-line arguments and the obstacle before them, and gives the one that they leave.
    """
    tried: dict[str, Obstacle | None] = {}

    def left_by(overrides: Overrides) -> Obstacle | None:
        arguments = _as_arguments(overrides)
        key = " ".join(arguments)
        if key not in tried:
            tried[key] = attempt(arguments, obstacle)
        return tried[key]

    for change in changes:
        if change.may_help(obstacle) and left_by(change.overrides) is None:
            return _as_arguments(change.overrides)

    taken: Overrides = {}
    untried = list(changes)
    while True:
        helpful = [change for change in untried if change.may_help(obstacle)]
        if not helpful:
            return []
        untried.remove(helpful[0])
        together = taken | helpful[0].overrides
        left = left_by(together)
        if left is None:
            return _as_arguments(together)
        if left.work != obstacle.work or left.need < _WORTHWHILE * obstacle.need:
            taken = together
            obstacle = left


def _as_arguments(overrides: Overrides) -> list[str]:
    return [f"--config.{path}={value}" for path, value in overrides.items()]

"""Counts kernels, loops and overlap in programs compiled for absent H100s. It needs [cuda-compiler] and Python 3.12.

Each run is GRPO with 32 x 8 samples for each card, and limits of 512 + 1,024 tokens. A layer's figure is the difference
between two depths.
"""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import Figures
from benchmarks.counted.plans import write_model
from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.commands.planning.absent import GPU_COMPILER_OPTIONS, absent_cudnn, absent_devices
from jaxrlhf.commands.planning.hlo import Computation, Instruction, Module, parse_module
from jaxrlhf.commands.planning.machines import Machine
from jaxrlhf.commands.planning.stand_ins import quietly, with_stand_ins
from jaxrlhf.commands.planning.work import CALL, Work, count_work, work_of
from jaxrlhf.engines.jax.decoding import DECODE_LOOP
from jaxrlhf.runtime.attached import quiet_idle_plugins
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform
from jaxrlhf.training.loop import make_trainer

_WEIGHT_BYTES = 1 << 20  # Smaller collectives, such as that of the norms' gradients, are not counted.


class Compiled(NamedTuple):
    text: str
    thunks: list[str]  # What the host launches, a line for each. Those within another are indented.

    @property
    def module(self) -> Module:
        return parse_module(self.text)

    @property
    def open_loops(self) -> int:
        """Those whose length depends on the data."""
        loops = (i for each in self.module.computations.values() for i in each.instructions if i.opcode == "while")
        return sum("known_trip_count" not in loop.attributes for loop in loops)


@contextlib.contextmanager
def planned(
    settings: config.Stage, devices: list[Any], memory: int, platform: Platform | None = None
) -> Iterator[Trainer]:
    with with_stand_ins(settings) as stand_in, quietly(), absent_cudnn("9.0"):
        mesh, tokens = stand_in.mesh, stand_in.microbatch_tokens
        context = Context.on_devices(mesh, tokens, devices, platform=platform, device_bytes=memory)
        context.is_planned = True
        yield make_trainer(stand_in, context)


def model_of_depth(size: str, layers: int, folder: Path) -> Path:
    file = write_model(size, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": layers}))
    return folder


def compiled(program_name: str, size: str, layers: int, cards: int = 1, top_p: float | None = None) -> Compiled:
    machine = Machine("h100", cards)
    rollout = config.Rollout(32 * cards, samples_per_prompt=8, max_prompt_tokens=512, max_new_tokens=1024, top_p=top_p)
    with tempfile.TemporaryDirectory() as scratch:
        actor = config.Model(str(model_of_depth(size, layers, Path(scratch, "model"))), remat=True)
        settings = config.GRPO("unused", actor=actor, data="unused", rewards=len, kl=config.KL(0), rollout=rollout)
        with planned(settings, absent_devices(machine), int(0.75 * machine.chip.memory)) as trainer:
            [program] = [program for program in trainer.programs if program.name == program_name]
            program.compiler_options |= GPU_COMPILER_OPTIONS | {"xla_dump_to": scratch}
            text = program.compiled.as_text()
        [thunks] = Path(scratch).glob("*thunk_sequence_after_thunk_passes.txt")
        return Compiled(text, thunks.read_text().splitlines())


def decoding_layer(size: str) -> dict[str, float]:
    two, three = (compiled("decode", size, layers) for layers in (2, 3))
    launches = [count_work(each.text)[DECODE_LOOP].launches for each in (two, three)]
    outermost = [line for line in two.thunks if line[:1].isdecimal()]
    return {
        "loops of data-dependent length": three.open_loops - two.open_loops,
        "kernels": launches[1] - launches[0],
        "command buffers in a run of steps": sum("kCommandBuffer" in line for line in two.thunks),
        "launches outside them": sum("kCommandBuffer" not in line for line in outermost),
    }


def expert_layer() -> dict[str, float]:
    """Forward and backward, for one microbatch of Qwen3-30B-A3B. Its experts' smaller matrix is 128 x 2048 x 768."""
    layers = 3
    module = compiled("actor gradient", "30B-A3B", layers).module
    bodies = _layer_loops(module, layers)
    instructions = [instruction for body in bodies for instruction in body.instructions]
    works = [work_of(module, instruction).get(CALL, Work()) for instruction in instructions]
    return {
        "loops": sum(instruction.opcode == "while" for instruction in instructions),
        "kernels": sum(work.launches for work in works),
        "copies of its experts": sum(not w.flops and w.bytes_moved >= 2 * 2 * 128 * 2048 * 768 for w in works),
    }


def collectives() -> dict[str, float]:
    """Of a layer of an 8B model on 8 cards, forward and backward."""
    module = compiled("actor gradient", "8B", 6, cards=8).module
    total = 0
    alone = 0
    for body in _layer_loops(module, 4):
        products = 0
        running = {}  # By each collective that has started, the products before it.
        for instruction in body.instructions:
            works = work_of(module, instruction).values()
            products += any(work.flops for work in works)
            if sum(work.collective_bytes for work in works) >= _WEIGHT_BYTES:
                total += 1
                running[instruction.name] = products
            elif instruction.opcode.endswith("-done"):
                alone += running.pop(instruction.operands[0].name, None) == products
        alone += len(running)  # They are synchronous.
    return {"collectives": total, "that overlap no product": alone}


def top_p_passes() -> dict[str, float]:
    """What it adds to a decoding step of 256 slots. Partial sums and the last few logits take bytes, but no pass."""
    logits = 256 * 151_936 * 4
    passes = []
    moved = []
    for top_p in (None, 0.9):
        module = compiled("decode", "1.5B", 1, top_p=top_p).module
        works = [work_of(module, instruction).get(CALL, Work()) for instruction in _launched(module, module.entry)]
        passes.append(sum(work.bytes_moved // logits for work in works))
        moved.append(sum(work.bytes_moved for work in works) / logits)
    return {"passes": passes[1] - passes[0], "all bytes, over the logits'": round(moved[1] - moved[0], 1)}


def _launched(module: Module, computation: Computation) -> Iterator[Instruction]:
    """With one turn of each loop."""
    for instruction in computation.instructions:
        if instruction.opcode == "while":
            yield from _launched(module, module.called(instruction, "body")[0])
        else:
            yield instruction


def _layer_loops(module: Module, least_turns: int) -> list[Computation]:
    def turns(loop: Instruction) -> int:
        return int(loop.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 0)

    loops = [each for each in module.entry.instructions if each.opcode == "while" and turns(each) >= least_turns]
    assert len(loops) == 2, "The forward and the backward scan were expected."
    return [module.called(loop, "body")[0] for loop in loops]


CASES = {
    "dense_decoding": lambda: decoding_layer("1.5B"),
    "expert_decoding": lambda: decoding_layer("30B-A3B"),
    "expert_update": expert_layer,
    "collectives": collectives,
    "top_p": top_p_passes,
}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    quiet_idle_plugins()
    return CASES[case]()

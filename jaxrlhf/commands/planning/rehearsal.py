"""Takes one real step on the host, with stand-ins for the programs, to count how often each of them runs."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.commands.planning.estimates import sampler_of
from jaxrlhf.commands.planning.stand_ins import LETTER_IDS, mixed_lengths
from jaxrlhf.rollout.engine import Request, Result
from jaxrlhf.rollout.jax.decoding import Arrivals, Cache, Decoding, Slots
from jaxrlhf.runtime.programs import Program
from jaxrlhf.stages.online import OnlineTrainer
from jaxrlhf.stages.trainer import Trainer


@dataclass
class Use:
    calls: int = 0
    turns: int = 0  # Of its loop over logit chunks or over decoding steps, in all calls.


def rehearse(trainer: Trainer, settings: config.Stage) -> dict[str, Use]:
    """The use of each program in a step that trains every model. The stage cannot train afterwards."""
    uses: dict[str, Use] = collections.defaultdict(Use)
    answers: dict[Program, Callable[..., Any]] = {}
    if sampler := sampler_of(trainer):
        slots = _SimulatedSlots(sampler.decoding, uses[sampler.run.decode.name])
        answers = dict(zip(sampler.programs, slots.answers(), strict=True))
    elif isinstance(trainer, OnlineTrainer) and isinstance(settings, config.Online):
        trainer.collector.engine = _SimulatedServers(settings.rollout.max_new_tokens)
    chunk = trainer.models[0].network.compute.platform.logit_chunk
    for program in trainer.programs:
        program.stand_in = _counted(answers.get(program) or _ones_for(program), uses[program.name], chunk)
    for model in trainer.models:
        model.weights = dict(model.network.shapes)
    trainer.step(1 + (settings.critic_warmup_steps if isinstance(settings, config.PPO) else 0))
    return uses


def _counted(answer: Callable[..., Any], use: Use, chunk: int) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        use.calls += 1
        use.turns += sum(math.ceil(a.target_mask.sum(1).max() / chunk) for a in arguments if isinstance(a, Microbatch))
        return answer(*arguments)

    return call


def _ones_for(program: Program) -> Callable[..., Any]:
    """Broadcast arrays take no memory, whatever their size. Flags are off."""
    outputs = program.trace().out_info
    return lambda *_: jax.tree.map(lambda x: np.broadcast_to(np.array(x.dtype != bool, x.dtype), x.shape), outputs)


def _completion(seed: int, limit: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return random.choice(LETTER_IDS, mixed_lengths(random, limit, 1)[0])


class _SimulatedSlots:
    """What `Decoding` does to the slots, for completions whose lengths follow from their seeds."""

    def __init__(self, decoding: Decoding, decode_use: Use) -> None:
        self._decoding, self._decode_use = decoding, decode_use
        self._final_lengths = np.zeros(decoding.slots, int)

    def answers(self) -> tuple[Callable[..., Any], ...]:
        """In the order of `SamplerPrograms`."""
        return lambda _: None, self._empty, lambda *_: None, self._admit, self._decode, lambda slots: slots

    def _empty(self) -> tuple[Cache, Slots]:
        slots = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._decoding.abstract_state()[1])
        return Cache(None, None, None, clock=0), slots

    def _admit(self, cache: Cache, slots: Slots, _: None, new: Arrivals) -> tuple[Cache, Slots]:
        for slot in np.flatnonzero(new.arrives):
            high, low = new.seed[slot].tolist()
            ids = _completion(high << 32 | low, self._decoding.rollout.max_new_tokens)
            slots.ids[slot, : len(ids)], self._final_lengths[slot] = ids, len(ids)
            slots.active[slot], slots.length[slot] = True, 0
        return cache, slots

    def _decode(self, _: None, cache: Cache, slots: Slots, leave_active: int) -> tuple[Cache, Slots]:
        remaining = self._final_lengths - slots.length
        steps = int(np.sort(remaining)[::-1][leave_active])
        self._decode_use.turns += steps
        slots = slots._replace(active=remaining > steps, length=slots.length + np.minimum(remaining, steps))
        return cache._replace(clock=cache.clock + steps), slots


class _SimulatedServers:
    """An `Engine` in place of vLLM, whose own work is not counted."""

    works_between_polls = False

    def __init__(self, max_new_tokens: int) -> None:
        self._limit = max_new_tokens
        self.programs: list[Program] = []
        self._batches: list[Sequence[Request]] = []

    def take_metrics(self) -> dict[str, float]:
        return {}

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def submit(self, requests: Sequence[Request], version: int) -> None:
        self._batches.append(requests)

    def poll(self, version: int) -> dict[Request, Result]:
        completions = {request: _completion(request.seed, self._limit).tolist() for request in self._batches.pop(0)}
        return {request: Result(ids, [0.0] * len(ids), "stop", version) for request, ids in completions.items()}

"""Takes one real step on the host, with stand-ins for the programs, to count how often each of them runs."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.online import OnlineTrainer
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.commands.planning.estimates import sampler_of
from jaxrlhf.commands.planning.stand_ins import LETTER_IDS, mixed_lengths
from jaxrlhf.commands.planning.work import CALL
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.jax.backend import OWN_PAGES, SHARED_PAGES
from jaxrlhf.engines.jax.cache import PoolShape, Rows, Tokens, reads_of
from jaxrlhf.engines.jax.decoding import DECODE_LOOP, Decoding, Sampled, Slots
from jaxrlhf.engines.jax.usage import reads_by_step
from jaxrlhf.kernels.attention.choice import block_sizes, keys_visited
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.kernels.attention.plain import KEY_LOOP
from jaxrlhf.kernels.costs import PER_KEY
from jaxrlhf.kernels.paged.reads import Reads
from jaxrlhf.kernels.proofs import PLAIN
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.logprobs import CHUNK_LOOP
from jaxrlhf.runtime.programs import Program

# A program's calls, and the turns of each of its open loops on a mean chip, under the names of `work.Counts`.
Use = collections.defaultdict[str, float]


def rehearse(trainer: Trainer, settings: config.Stage) -> dict[str, Use]:
    """The use of each program in a step that trains every model. The stage cannot train afterwards."""
    uses: dict[str, Use] = collections.defaultdict(lambda: Use(float))
    answers: dict[Program, Callable[..., Any]] = {}
    sampler = sampler_of(trainer)
    if sampler:
        simulated = _SimulatedDecoding(sampler.decoding)
        answers |= dict.fromkeys((sampler.run.lay_out, sampler.run.empty), lambda *_: None)
        answers[sampler.run.prefill] = functools.partial(simulated.prefill, uses[sampler.run.prefill.name])
        answers |= {each: functools.partial(simulated.decode, uses[each.name]) for each in sampler.run.decode.values()}
    elif isinstance(trainer, OnlineTrainer):
        trainer.collector.engine = _SimulatedServers()
    if isinstance(trainer, OnlineTrainer):
        trainer.actor.skips_flat_groups = False  # The stand-ins give every sample the same reward.
    compute = trainer.models[0].network.compute
    for program in trainer.programs:
        program.stand_in = _counted(answers.get(program) or _ones_for(program), uses[program.name], compute)
    for model in trainer.models:
        model.weights = dict(model.network.shapes)
    first = 1 + (settings.critic_warmup_steps if isinstance(settings, config.PPO) else 0)
    # With `extra_prompts`, steps differ by what is left over for them, and the first have nothing.
    warm_up = 0
    if isinstance(settings, config.Online) and settings.rollout.extra_prompts:
        warm_up = settings.rollout.age_limit
    counted = max(2 * (warm_up - 1), 1)
    for step in range(warm_up + counted):
        if step == warm_up:
            for use in uses.values():
                use.clear()
        trainer.step(first + step)
    for use in uses.values():
        use.update({part: count / counted for part, count in use.items()})
    return uses


def _counted(answer: Callable[..., Any], use: Use, compute: Compute) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        use[CALL] += 1
        for batch in (argument for argument in arguments if isinstance(argument, Microbatch)):
            own_targets = batch.target_mask.sum(1).max() / compute.mesh.shape["sequence"]
            use[CHUNK_LOOP] += math.ceil(own_targets / compute.platform.logit_chunk)
            trees = zip(batch.positions, batch.subtree_ends, strict=True)
            visited = [keys_visited(compute.attention, Pattern(), compute.platform, *tree) for tree in trees]
            keys = float(np.mean(visited))
            use[PER_KEY] += keys
            use[KEY_LOOP] += keys / block_sizes(PLAIN, batch.size, compute.platform)[1]
        return answer(*arguments)

    return call


def _ones_for(program: Program) -> Callable[..., Any]:
    """A stand-in whose outputs are all 1, or False for flags. They are broadcast, and so take no memory."""
    outputs = program.trace().out_info
    return lambda *_: jax.tree.map(lambda x: np.broadcast_to(np.array(x.dtype != bool, x.dtype), x.shape), outputs)


def _completion(seed: int, limit: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return random.choice(LETTER_IDS, mixed_lengths(random, limit, 1)[0])


class _SimulatedDecoding:
    """What `Decoding` gives the host, for completions whose lengths follow from their seeds."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._completions: dict[int, np.ndarray] = {}

    def prefill(self, use: Use, _weights: Any, _cache: None, rows: Rows, tokens: Tokens) -> None:
        for shard in range(self._decoding.shards):
            own = jax.tree.map(operator.itemgetter(shard), (rows, tokens))
            for number, pool in enumerate(self._decoding.pools):
                self._count_pages(use, pool, *reads_of(self._decoding.cache_shape, number, pool.window, *own))

    def decode(
        self, use: Use, _weights: Any, _cache: None, rows: Rows, slots: Slots, stop_at_active: int
    ) -> tuple[None, Sampled]:
        most = self._decoding.cache_shape.steps
        ids = np.zeros((*slots.room.shape, most), int)
        remaining = np.zeros_like(slots.room)
        for slot in zip(*np.nonzero(slots.room), strict=True):
            completion = self._completion(*slots.seed[slot].tolist())
            rest = completion[slots.sampled_count[slot] :][: slots.room[slot]]
            ids[slot][: len(rest)] = rest[:most]
            remaining[slot] = len(rest)
        longest_first = np.sort(remaining, None)[::-1]
        steps = min(int(longest_first[stop_at_active]), most)
        lengths = np.minimum(remaining, steps)
        use[DECODE_LOOP] += steps
        for found in reads_by_step(self._decoding, rows, slots, lengths):
            self._count_pages(use, *found)
        return None, Sampled(lengths, ids, np.zeros(ids.shape))

    def _count_pages(self, use: Use, pool: PoolShape, *both: Reads) -> None:
        """A kernel reads each task's own pages. In the plain loop, all go on as long as the longest."""
        decoding = self._decoding
        share = len(pool.layers) / sum(len(each.layers) for each in decoding.pools) / decoding.shards
        for name, reads in zip((OWN_PAGES, SHARED_PAGES), both, strict=True):
            first, end = reads.page_range(decoding.cache_shape.page)
            pages = end - first
            turns = pages.max(-1) if decoding.kernel == PLAIN else pages.mean(-1)
            use[name] += share * turns.sum()

    def _completion(self, high: int, low: int) -> np.ndarray:
        seed = high << 32 | low
        if seed not in self._completions:
            limit = self._decoding.rollout.max_new_tokens
            stop_ids = self._decoding.stop_ids
            ids = np.array(_completion(seed, limit))
            if not stop_ids:
                ids = np.resize(ids, limit)
            elif len(ids) < limit and ids[-1] not in stop_ids:
                ids[-1] = stop_ids[0]
            self._completions[seed] = ids
        return self._completions[seed]


class _SimulatedServers:
    """An `Engine` in place of vLLM, whose own work is not counted."""

    works_in_background = True
    busy_seconds = 0.0

    def __init__(self) -> None:
        self.programs: list[Program] = []

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def sample(self, request: Request) -> Result:
        ids = _completion(request.seed, request.limit).tolist()
        return Result(ids, [0.0] * len(ids), "stop")

    def resume(self, version: int) -> None: ...

    def advance(self, gather: bool) -> None: ...

    def pause(self) -> None: ...

    def take_metrics(self) -> dict[str, float]:
        return {}

"""Generation on vLLM: keeps the servers on the actor's weights, proves that they are, and outlasts their failures."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.stop_strings import StopStrings
from jaxrlhf.engines.vllm.fleet import Fleet
from jaxrlhf.engines.vllm.generation import Generation
from jaxrlhf.engines.vllm.probes import Probes
from jaxrlhf.engines.vllm.requirements import Requirements
from jaxrlhf.engines.vllm.server import Sampling, Server, ServerDown
from jaxrlhf.engines.vllm.transfer import Transfer
from jaxrlhf.errors import RunError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.models.network import Weights
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.threads import in_background

_FLOAT32_GAP, _ROUNDED_GAP = 0.002, 0.15
_SECONDS_BETWEEN_POLLS = 0.005
_WAVES = 4  # Each wave is scored by itself, and may leave a microbatch part empty.


@dataclasses.dataclass
class _Batch:
    missing: dict[int, list[Request]]  # Groups with one prompt each, by number.
    wave: int  # Groups to wait for at a time. 0: it takes what there is.
    generation: Generation | None = None
    version: int = 0
    revivals: int = 0  # How many there had been when `generation` began.

    def is_sound(self) -> bool:
        return self.generation is not None and not self.generation.errors

    def take(self) -> list[tuple[int, list[tuple[Any, ...]]]]:
        """Complete groups, as JSON for the other hosts. An error is raised only once nothing else is left to take."""
        assert self.generation
        is_over = self.wave or self.generation.is_over
        if not (complete := self.generation.take(min(self.wave, len(self.missing)))) and is_over:
            raise next(iter(self.generation.errors.values()))
        return [(group, list(map(_plain, results))) for group, results in sorted(complete.items())]


class VLLMEngine:
    """An `Engine` on servers."""

    def __init__(
        self,
        actor: Pretrained,
        rollout: config.Rollout,
        stop_ids: Sequence[int],
        context: Context,
        *,
        longest_prompt: int,
        probe_prompts: Sequence[list[int]],
    ) -> None:
        assert isinstance(rollout.engine, config.VLLM)
        self._actor, self._options, self._meter = actor, rollout.engine, context.meter
        strings = StopStrings(rollout.stop, actor.folder.tokenizer) if rollout.stop else None
        self._sampling = Sampling(rollout.max_new_tokens, stop_ids, rollout.top_k, rollout.top_p, strings)
        self._rollout, self.works_between_polls = rollout, not rollout.has_turns  # Turns wait for the next poll.
        self.transfer = Transfer(actor, lambda work: self.fleet.on_each(work))
        network = actor.network
        rank = network.adapters.rank if network.adapters and self.transfer.sends_adapter else None
        tokens = longest_prompt + rollout.episode_tokens
        requirements = Requirements(actor.folder, str(network.compute.dtype), tokens, rank, bool(rollout.stop))
        self.fleet = Fleet(self._options, actor, requirements)
        self.probes = Probes(network, probe_prompts, rollout.max_new_tokens, context)
        self.programs = self.probes.programs
        self._run = uuid.uuid4().hex[:8]  # Tells our stamps from those of another run.
        self._version = 0  # The actor's, when it was last heard of.
        self._served: int | None = None  # None: the servers may hold anything.
        self._proven = False
        self._batches: list[_Batch] = []
        self._generations: list[Generation] = []
        self._most_gap = self._probe_gap = math.nan
        self._revivals = self._revivals_reported = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.fleet.running() as self.transfer.folder:
            hosts.on_leader(self.transfer.require_room)
            try:
                yield
            finally:
                for generation in self._generations:
                    generation.cancel()

    def take_metrics(self) -> dict[str, float]:
        retries, self._revivals_reported = self._revivals - self._revivals_reported, self._revivals
        return {"sampler/probe_gap": self._probe_gap, "sampler/retries": retries}

    def submit(self, requests: Sequence[Request], version: int) -> None:
        """Sets the servers generating with the actor as it is now."""
        self._version = version
        self._persistently(self._sync)
        if self._rollout.has_turns:  # Each goes alone. Its number leads to the server that has its group's tokens.
            size, servers = self._rollout.samples_per_prompt, len(self._options.urls) or self._options.data_parallel
            batch = _Batch({(e := r.episode or 0) * servers + e // size % servers: [r] for r in requests}, wave=0)
        else:
            groups = dict(enumerate(list(group) for _, group in itertools.groupby(requests, lambda r: r.prompt)))
            batch = _Batch(groups, wave=math.ceil(len(groups) / _WAVES))
        self._batches.append(batch)
        self._generate(batch)

    def release(self) -> None:
        """The servers' prefix caches look after themselves."""

    def poll(self, version: int) -> dict[Request, Result]:
        """Serves the latest submission first: an earlier one is a batch ahead, for which nothing waits yet."""
        self._version, results = version, dict[Request, Result]()
        for batch in self._batches if self._rollout.has_turns else self._batches[-1:]:
            results |= self._persistently(functools.partial(self._next_wave, batch))
        self._batches = [batch for batch in self._batches if batch.missing]
        if not results:
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return results

    def _next_wave(self, batch: _Batch) -> dict[Request, Result]:
        if batch.revivals < self._revivals and not hosts.on_leader(batch.is_sound):
            batch.generation = None  # It met a failure that has been mended since.
        try:
            if batch.generation is None:  # The weights that began the batch may be gone by now.
                self._sync()
                self._generate(batch)
            taken = self.fleet.on_leader(batch.take)
        except ServerDown:
            batch.generation = None
            raise
        return {
            request: Result(ids, logprobs, stop_reason, batch.version)
            for group, results in taken
            for request, (ids, logprobs, stop_reason) in zip(batch.missing.pop(group), results, strict=True)
        }

    def _generate(self, batch: _Batch) -> None:
        servers = self.fleet.servers if hosts.is_leader() else []
        batch.generation, batch.version = Generation(servers, dict(batch.missing), self._sampling), self._version
        batch.revivals = self._revivals
        self._generations.append(batch.generation)

    def _persistently(self, work: Callable[[], Any]) -> Any:
        """Brings failed servers back and tries again, a bounded number of times."""
        for attempt in range(self._options.retries + 1):
            try:
                if attempt:
                    self.fleet.revive()
                return work()
            except ServerDown as error:
                self._served, failure = None, error
                if attempt < self._options.retries:
                    self._revivals += 1
                    logger.warning(f"{error} Trying again ({attempt + 1} of {self._options.retries}).")
        raise RunError(f"{failure} The last checkpoint is intact. {self.fleet.last_words()}")

    def _sync(self) -> None:
        if self._served == self._version:
            return
        with self._meter.phase("generate"):  # No completion may span two versions.
            while self._generations:
                self._generations[-1].wait()
                self._generations.pop()
        with self._meter.phase("sync"):
            with_base, self._served = self._served is None, None
            if not self._proven:
                self._prove_transfer()
                self._proven, with_base = True, False
            self._send(self._actor.weights, f"step {self._version}", with_base)
            self._require_agreement()
            self._served = self._version

    def _send(self, weights: Weights, name: str, with_base: bool) -> None:
        self.transfer.send(weights, f"{self._run}: {name}", with_base=with_base)

    def _prove_transfer(self) -> None:
        """One update may be smaller than the noise of bfloat16, so first sends a change that cannot be missed."""
        dtypes = {str(self._actor.network.compute.dtype), *self.fleet.wait_until_up()}
        self._most_gap = self._options.max_probe_gap or (_FLOAT32_GAP if dtypes == {"float32"} else _ROUNDED_GAP)
        self.fleet.on_each(lambda server: server.call("POST", "/resume"))  # A run may have died in a sync.
        weights = self._actor.weights
        changed = self.probes.visibly_changed(weights, self._probe()[0], max(3 * self._most_gap, 0.1))
        self._send(changed, "a test", with_base=True)
        for server, results in zip(self.fleet.servers, self._probe(), strict=True):
            to_changed, to_actor = self.probes.gap(changed, results), self.probes.gap(weights, results)
            if not to_changed < min(2 * self._most_gap, to_actor / 2):
                self._send(weights, "the start", with_base=False)
                raise RunError(
                    f"{server} did not take on weights that were changed as a test: its log-probabilities are "
                    f"{to_changed:.2g} from theirs, and {to_actor:.2g} from the actor's. Check that it runs the "
                    "actor's architecture, unquantised, and that it sees this machine's VLLM.sync_dir."
                )

    def _require_agreement(self) -> None:
        gaps = [self.probes.gap(self._actor.weights, results) for results in self._probe()]
        self._probe_gap = max(gaps)
        if self._probe_gap > self._most_gap:
            raise RunError(
                f"{self.fleet.servers[np.argmax(gaps)]} does not agree with the actor after step {self._version}: "
                f"log-probabilities differ by {self._probe_gap:.2g} on average, above VLLM.max_probe_gap "
                f"({self._most_gap:g}). Nothing was trained on its completions."
            )

    def _probe(self) -> list[list[Result]]:
        """Each server's results for the probes."""

        def ask(server: Server) -> list[tuple[Any, ...]]:
            calls = [
                in_background(functools.partial(server.complete, request, self.probes.sampling))
                for request in self.probes.requests
            ]
            return [_plain(call.result()) for call in calls]

        return [[Result(*result) for result in results] for results in self.fleet.on_each(ask)]


def _plain(result: Result) -> tuple[Any, ...]:
    return result.ids, result.logprobs, result.stop_reason

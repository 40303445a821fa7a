"""Generation on vLLM. It sends the actor's weights to the servers, checks them, and restarts servers that fail."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.stop_strings import StopStrings
from jaxrlhf.engines.vllm.fleet import Fleet
from jaxrlhf.engines.vllm.gate import Gate
from jaxrlhf.engines.vllm.links import Link, NCCLLink
from jaxrlhf.engines.vllm.probes import Probes
from jaxrlhf.engines.vllm.requirements import REQUESTS_AT_ONCE, Requirements
from jaxrlhf.engines.vllm.server import Sampling, Server, ServerDown
from jaxrlhf.engines.vllm.transfer import Transfer, adapter_rank
from jaxrlhf.errors import RunError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.models.network import Weights
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.open_files import raise_open_file_limit
from jaxrlhf.threads import in_background, side_by_side

_FLOAT32_GAP = 0.002
_ROUNDED_GAP = 0.15
_SECONDS_BETWEEN_LOOKS = 0.005


class VLLMEngine:
    """An `Engine` on servers. Each request has a thread, and only the main thread changes or mends the servers."""

    works_in_background = True

    def __init__(
        self,
        actor: Pretrained,
        rollout: config.Rollout,
        stop_ids: Sequence[int],
        context: Context,
        *,
        longest_prompt: int,
        probes: Sequence[list[int]],
    ) -> None:
        assert isinstance(rollout.engine, config.VLLM)
        self._actor = actor
        self._options = rollout.engine
        self._meter = context.meter
        self._sampling = Sampling(stop_ids, rollout.top_k, rollout.top_p)
        self._stop_strings = functools.cache(functools.partial(StopStrings, tokenizer=actor.folder.tokenizer))
        network = actor.network
        rank = adapter_rank(actor, self._options)
        tokens = longest_prompt + rollout.episode_tokens
        requirements = Requirements(actor.folder, str(network.compute.dtype), tokens, rank, bool(rollout.stop))
        self.fleet = Fleet(self._options, actor, requirements)
        self.transfer = Transfer(actor, self._options, self.fleet)
        self.probes = Probes(network, probes, rollout.max_new_tokens, context)
        self.programs = self.probes.programs
        self._run = uuid.uuid4().hex[:8]  # Tells our labels from those of another run.
        self._version = 0  # The actor's, as of the last `resume`.
        self._served: int | None = None  # None: the servers may hold anything.
        self._proven = False
        self._is_asleep = False
        self._most_gap = self._probe_gap = math.nan
        self._gate = Gate()
        self._slots: dict[Server, asyncio.Semaphore] = collections.defaultdict(self._new_slots)
        self._failure: ServerDown | None = None  # The first that a request has met since the last sync.
        self._has_answered = False  # Since the last failure.
        self._retries_in_a_row = 0
        self._retries = 0

    @property
    def busy_seconds(self) -> float:
        return self._gate.busy_seconds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.fleet.running() as self.transfer.folder:
            self.transfer.links()  # Mistakes show before any weights are loaded.
            try:
                yield
            finally:
                self._gate.close(for_good=True)
                if not self._gate.is_clear():
                    for server in self.fleet.servers:
                        with contextlib.suppress(RunError):
                            server.interrupt()
                if self.transfer.link:
                    self.transfer.link.close()

    async def sample(self, request: Request) -> Result:
        """A group's requests go to one server, whose prefix cache has their tokens."""
        server = self.fleet.servers[request.group % len(self.fleet.servers)]
        slots = self._slots[server]
        loop = asyncio.get_running_loop()
        await slots.acquire()
        call = in_background(functools.partial(self._complete, server, request))
        call.add_done_callback(lambda _: loop.call_soon_threadsafe(slots.release))  # It outlasts a cancelled episode.
        return await asyncio.wrap_future(call)

    def resume(self, version: int) -> None:
        self._version = version
        self._keep_serving()

    def advance(self, gather: bool) -> None:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._keep_serving()

    def pause(self) -> None:
        """The servers go on while the trainer trains, unless they are to sleep."""
        if not self._options.sleep or self._is_asleep:
            return
        self._is_asleep = True
        try:
            with self._meter.phase("sync"):
                self._clear()
                self.fleet.on_each(Server.sleep)
        except ServerDown as error:
            self._failure = self._failure or error

    def take_metrics(self) -> dict[str, float]:
        retries = self._retries
        self._retries = 0
        return {"sampler/probe_gap": self._probe_gap, "sampler/retries": retries}

    def _new_slots(self) -> asyncio.Semaphore:
        spare_sockets = raise_open_file_limit() // 2
        return asyncio.Semaphore(min(REQUESTS_AT_ONCE, spare_sockets // len(self.fleet.servers)))

    def _complete(self, server: Server, request: Request) -> Result:
        sampling = dataclasses.replace(
            self._sampling,
            stop_ids=list(dict.fromkeys([*self._sampling.stop_ids, *request.stop_ids])),
            stop_strings=self._stop_strings(tuple(request.stop)) if request.stop else None,
        )
        while True:
            with self._gate.passing() as version:
                try:
                    result = server.complete(request, sampling)
                    server.require_label()
                except ServerDown as error:
                    self._gate.close()  # Until the main thread has mended it.
                    self._failure = self._failure or error
                else:
                    self._has_answered |= bool(result.stop_reason)
                    return dataclasses.replace(result, version=version)

    def _keep_serving(self) -> None:
        """Returns once the servers have the actor's weights. Failed servers are restarted, up to `retries` times."""
        has_failed = False
        while True:
            try:
                if has_failed:
                    self._revive()
                else:
                    self.fleet.on_leader(self._raise_failure)
                if self._served != self._version:
                    self._sync()
                elif self._is_asleep:
                    self._wake()
                return
            except ServerDown as error:
                has_failed = True
                self._note_failure(error)

    def _revive(self) -> None:
        link = self.transfer.link
        if link:
            link.close()
        self.fleet.revive(everyone=isinstance(link, NCCLLink))  # The other ranks may wait for the lost one.

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _note_failure(self, error: ServerDown) -> None:
        self._served = None
        if hosts.on_leader(lambda: self._has_answered):
            self._retries_in_a_row = 0
        self._has_answered = False
        if self._retries_in_a_row == self._options.retries:
            raise RunError(f"{error} The last checkpoint is intact. {self.fleet.last_words()}") from None
        self._retries_in_a_row += 1
        self._retries += 1
        logger.warning(f"{error} Trying again ({self._retries_in_a_row} of {self._options.retries}).")

    def _clear(self) -> None:
        """Requests in flight come back with their tokens so far. Their episodes ask again, and wait at the gate."""
        self._gate.close()
        while not hosts.on_leader(lambda: self._gate.is_clear(_SECONDS_BETWEEN_LOOKS)):
            self.fleet.on_each(Server.interrupt)  # Again if need be: a request may still have been on its way.

    def _open(self) -> None:
        self._is_asleep = False
        self._gate.open(self._version)

    def _wake(self) -> None:
        with self._meter.phase("sync"):
            self.fleet.resume()
            self._open()

    def _sync(self) -> None:
        with self._meter.phase("sync"):
            self._clear()
            with_base = hosts.on_leader(lambda: self._served is None or self._failure is not None)
            self._served = self._failure = None
            if not self._proven:
                self._choose_link()
                self._proven = True
                with_base = False
            self._send(self._actor.weights, f"step {self._version}", with_base)
            self._require_agreement()
            self._served = self._version
            self._open()

    def _send(self, weights: Weights, name: str, with_base: bool) -> None:
        self.transfer.send(weights, f"{self._run}: {name}", with_base=with_base)

    def _choose_link(self) -> None:
        self.fleet.wait_until_up()
        dtypes = {str(self._actor.network.compute.dtype), *(each.dtype for each in self.fleet.abilities)}
        self._most_gap = self._options.max_probe_gap or (_FLOAT32_GAP if dtypes == {"float32"} else _ROUNDED_GAP)
        *faster, last = self.transfer.links()
        for link in faster:
            try:
                return self._prove(link)
            except RunError as error:
                logger.warning(f'VLLM.transfer="{link.name}" failed its test, so the next is tried. {error}')
                self._revive()
        self._prove(last)

    def _prove(self, link: Link) -> None:
        """One update may be smaller than the noise of bfloat16, so first sends a change that cannot be missed."""
        self.transfer.use(link)
        self.fleet.resume()  # A run may have died in a sync.
        weights = self._actor.weights
        changed = self.probes.visibly_changed(weights, self._probe()[0], max(3 * self._most_gap, 0.1))
        self._send(changed, "a test", with_base=True)
        for server, results in zip(self.fleet.servers, self._probe(), strict=True):
            to_changed = self.probes.gap(changed, results)
            to_actor = self.probes.gap(weights, results)
            if not to_changed < min(2 * self._most_gap, to_actor / 2):
                self._send(weights, "the start", with_base=False)
                raise RunError(
                    f"{server} did not take on weights that were changed as a test: its log-probabilities are "
                    f"{to_changed:.2g} from theirs, and {to_actor:.2g} from the actor's. Check that it runs the "
                    "actor's architecture, unquantised, and that any VLLM.sync_dir is the same folder for both."
                )
        logger.info(f'Weights go to vLLM by transfer="{link.name}".')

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
            return side_by_side(lambda request: _plain(server.complete(request, Sampling())), self.probes.requests)

        return [[Result(*result) for result in results] for results in self.fleet.on_each(ask)]


def _plain(result: Result) -> tuple[Any, ...]:
    return result.ids, result.logprobs, result.stop_reason

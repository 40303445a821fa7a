"""What every engine takes and gives."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxrlhf.batching.prefixes import common_length
from jaxrlhf.data.episode import StopReason
from jaxrlhf.runtime.programs import Program


@dataclass(frozen=True, eq=False)
class Request:
    """One turn to sample. Its result depends on these and on the weights, and not on any other request."""

    prompt: Sequence[int]
    seed: int
    temperature: float  # 0: the likeliest token.
    sampled: Sequence[int] = ()  # The turn's tokens so far, if an earlier request for it was cut.
    limit: int | None = None  # Of the turn's tokens, where that is less than `max_new_tokens`.
    episode: int | None = None  # The same in all turns of one. Each prompt then goes on from the last turn's tokens.
    shared: int = 0  # How many of the prompt's first tokens all samples of its group have. They are read together.


@dataclass(frozen=True)
class Result:
    ids: list[int]  # The stop token included.
    logprobs: list[float]  # Under the distribution that each was drawn from, temperature and truncation included.
    stop_reason: StopReason | None  # None: it was cut, and can go on.
    version: int = 0
    routing: np.ndarray | None = field(default=None, compare=False)  # [ids, layers, experts], if it is to be replayed.


class Engine(Protocol):
    """A `version` is the number of steps that the actor's weights have been through. All hosts make the same calls."""

    programs: list[Program]
    works_between_polls: bool

    def running(self) -> AbstractContextManager[None]:
        """Holds whatever the engine needs outside this process."""

    def submit(self, requests: Sequence[Request], version: int) -> None:
        """Requests with the same prompt should be adjacent."""

    def poll(self, version: int) -> dict[Request, Result]:
        """Waits until some requests have ended, and gives each result once.

        Where episodes have several turns it waits only briefly, as more requests may be about to come.
        """

    def release(self) -> None:
        """No more turns follow for now, so what is held for them can go."""

    def take_metrics(self) -> dict[str, float]:
        """Counts are since the last call."""


def complete(engine: Engine, requests: Sequence[Request], version: int = 0) -> list[Result]:
    """The results in order, from an engine that has nothing else to do."""
    engine.submit(requests, version)
    results: dict[Request, Result] = {}
    while len(results) < len(requests):
        results |= engine.poll(version)
    engine.release()
    return [results[request] for request in requests]


def seeded_requests(prompts: Sequence[Sequence[int]], temperature: float, *context: int) -> list[Request]:
    """Each gets a 64-bit seed that follows from the context, such as seed and step, and from its index alone."""
    seeds = np.random.SeedSequence(context).generate_state(len(prompts), np.uint64).tolist()
    shared = [length for _, group in itertools.groupby(prompts) for length in shared_lengths(list(group))]
    return [Request(p, seed, temperature, shared=n) for p, seed, n in zip(prompts, seeds, shared, strict=True)]


def shared_lengths(prompts: Sequence[Sequence[int]]) -> list[int]:
    """`Request.shared` for each sample of a group. A prompt's last token goes through the model with each sample."""
    if len(prompts) < 2:
        return [0] * len(prompts)
    most = min(map(len, prompts)) - 1
    first, last = min(map(list, prompts)), max(map(list, prompts))  # Those between them share what these two do.
    return [min(common_length(np.array(first), np.array(last)), most)] * len(prompts)

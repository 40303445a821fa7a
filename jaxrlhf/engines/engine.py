"""The interface of an engine, with its requests and results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxrlhf.data.episode import StopReason
from jaxrlhf.runtime.programs import Program


@dataclass(frozen=True, eq=False)
class Request:
    """One turn to sample. Its result depends on these and on the weights. Other requests affect only rounding."""

    prompt: Sequence[int]
    seed: int
    temperature: float  # 0: the likeliest token.
    limit: int  # The most tokens in the turn, `sampled` included.
    sampled: Sequence[int] = ()  # The turn's tokens so far, if an earlier request for it was interrupted.
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()  # In addition to the engine's own.
    group: int = 0
    episode: int | None = 0  # The turns of one episode go to one shard. None: it is not known, as in `serve`.
    shared: int = 0  # How many of the prompt's first tokens all samples of its group have. They are read together.
    has_turns: bool = False  # Whether a later request of its episode may go on from its tokens.


@dataclass(frozen=True)
class Result:
    ids: list[int]  # The stop token included.
    logprobs: list[float]  # With the temperature and truncation. At temperature 0, with the rollout's temperature.
    stop_reason: StopReason | None  # None: it was interrupted, and can go on.
    version: int = 0  # The number of steps that the weights had been through.
    routing: np.ndarray | None = field(default=None, compare=False)  # [ids, layers, experts], if it is to be replayed.


class Engine(Protocol):
    """Episodes await `sample` on the event loop. All hosts make the other calls alike, from the main thread."""

    programs: list[Program]
    works_in_background: bool  # Whether it samples while the trainer trains. Only the leader can then reach it.

    @property
    def busy_seconds(self) -> float:
        """The total time for which it has had something to sample."""

    def running(self) -> AbstractContextManager[None]:
        """Holds whatever the engine needs outside this process."""

    async def sample(self, request: Request) -> Result: ...

    def resume(self, version: int) -> None:
        """From now on, tokens come from the actor's weights as they are."""

    def advance(self, gather: bool) -> None:
        """Works or waits for a short while. With `gather`, each host has requests of its own."""

    def pause(self) -> None:
        """Gives the devices back to the trainer. Requests that need them are interrupted."""

    def take_metrics(self) -> dict[str, float]:
        """Counts are since the last call."""

"""A request in the sampler, and the pages that its tokens fall into."""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrlhf.batching.sequences import as_array
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.jax.pages import NO_PAGE


class Span(NamedTuple):
    """The positions that one page holds."""

    start: int
    end: int
    digest: bytes | None  # A hash of all tokens up to its end and of where its pages begin. None: decoding adds to it.


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    shared: int  # How many tokens its shared pages hold.
    ids: list[int] = field(default_factory=list)  # The tokens that it has sampled.
    logprobs: list[np.ndarray] = field(default_factory=list)  # An array for each decoding call.
    routing: list[np.ndarray] = field(default_factory=list)
    has_stopped: bool = False
    position: int = 0  # Of the next token to go through the model. All before it belong in the cache.
    room: int = 0  # How many more tokens it may sample.

    # While it is admitted:
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int32))  # [pools, table width]
    first_pages: list[int] = field(default_factory=list)  # For each pool, the first of the table that it still holds.
    page_count: int = 0
    shared_digest: bytes | None = None  # The hash of its last shared page.
    state: int = NO_PAGE  # Its own recurrent state.
    snapshots: list[int] = field(default_factory=list)  # The states that it holds of prefixes, which others can reuse.
    source_state: int = NO_PAGE  # The state from which it goes on: its own, or a snapshot.

    def __post_init__(self) -> None:
        self.start_again()

    def start_again(self) -> None:
        self.ids = []
        self.logprobs = []
        self.routing = []
        self.position = len(self.request.prompt) + len(self.request.sampled) - 1
        self.room = self.request.limit - len(self.request.sampled)

    def add(self, ids: list[int], logprobs: np.ndarray, has_stopped: bool) -> None:
        self.ids += ids
        self.logprobs.append(logprobs)
        self.has_stopped = has_stopped
        self.position += len(ids)
        self.room = 0 if has_stopped else self.room - len(ids)

    def cut_short(self) -> None:
        self.room = 0

    @property
    def last_token(self) -> int:
        """The token at `position`."""
        tokens = self.ids or self.request.sampled or self.request.prompt
        return tokens[-1]

    def context(self) -> np.ndarray:
        """The tokens before `position`."""
        return as_array([*self.request.prompt, *self.request.sampled, *self.ids], np.int32)[:-1]


@functools.lru_cache(1)  # A group's samples come in a row.
def spans_of(int32s: bytes, shared: int, page: int) -> list[Span]:
    """Divides a context into pages: first its `shared` tokens, and then its own, which begin on a new page.

    Only a page that prefill alone writes has a hash. Decoding rounds differently, and no result may depend on what is
    cached. The context comes as bytes so that it can be a key of the `lru_cache`.
    """
    context = np.frombuffer(int32s, np.int32)
    spans: list[Span] = []
    running = hashlib.blake2b(digest_size=16)
    for first, last, is_shared in ((0, shared, True), (shared, len(context), False)):
        for start in range(first, last, page):
            end = min(start + page, last)
            running.update(context[start:end].tobytes())
            is_complete = is_shared or end - start == page
            spans.append(Span(start, end, running.digest() if is_complete else None))
        if shared and is_shared:
            running.update(np.int32(-1).tobytes())  # Marks where the shared pages end. No token has this id.
    return spans

"""The sampler's cache on the devices, and how the host describes its sequences to them.

Each shard of slots has a pool of pages for its layers with full attention, one for those with a sliding window, and
one of recurrent states. A sequence's pages are those of the tokens that its group shares, and then its own. Its own
tokens begin on a new page, so a group's prompt is stored once down to the last token, and no page is ever copied.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrlhf.kernels.paged.reads import Reads
from jaxrlhf.models.architecture import Architecture


class PoolShape(NamedTuple):
    layers: tuple[int, ...]
    window: int | None
    pages: int
    heads: tuple[int, int]  # Of keys, and the size of each.


@dataclass(frozen=True)
class CacheShape:
    """For each shard."""

    longest: int  # The tokens of one sequence.
    page: int  # In tokens.
    steps: int  # The most decoding steps in one call, after which the host sees to the pages again.
    readers: int = 1  # The most sequences that read their shared pages together.
    pages: int = 1
    sliding_pages: int = 1
    states: int = 1

    @property
    def table_width(self) -> int:
        return self.pages_for(self.longest) + 1  # The last shared page may be part empty.

    def pools(self, a: Architecture) -> list[PoolShape]:
        """For the layers that have keys of their own."""
        heads = {n: x.cached_heads for n, x in enumerate(a.layers) if not (x.delta or x.reuses_keys)}
        is_apart = (a.window or math.inf) < self.longest or len(set(heads.values())) > 1
        sliding = tuple(layer for layer in heads if is_apart and layer in a.sliding_layers)
        full = tuple(layer for layer in heads if layer not in sliding)
        pools = (full, None, self.pages), (sliding, a.window, self.sliding_pages)
        return [PoolShape(layers, window, pages, heads[layers[0]]) for layers, window, pages in pools if layers]

    def pages_for(self, tokens: Any, window: int | None = None) -> Any:
        """The most pages that so many consecutive tokens hold while they decode."""
        pages = -(-tokens // self.page)
        return min(pages, math.ceil((window + self.steps) / self.page) + 1) if window else pages

    def place_of(self, position: Any, shared: Any) -> Any:
        """Where a token is along its sequence's pages."""
        return position + (position >= shared) * (-shared % self.page)


class State(NamedTuple):
    """Of one recurrent layer. A layer with an indexer has only a history, of that indexer's keys."""

    history: Any  # [shards, states, tokens, channels]: the convolution's last inputs.
    state: Any  # [shards, states, heads, key_dim, value_dim]


class Cache(NamedTuple):
    """By layer."""

    pages: dict[int, Any]  # [shards, pages, kv_heads, page, width]
    states: dict[int, State]
    group_keys: dict[int, Any]  # An indexer's: [shards, pages, the groups that can end in a page, head_dim].


class Tokens(NamedTuple):
    """Each [shards, rows, tokens of a row]. A row is a slot with one token, or a chunk of a prompt."""

    ids: Any
    positions: Any
    active: Any


class Rows(NamedTuple):
    """Where the rows' sequences are in the cache. Each array has the shards as its first axis."""

    tables: Any  # [rows, pools, table width]: its pages.
    shared: Any  # [rows]: how many tokens its shared pages hold.
    groups: Any  # [groups, readers]: the rows that read the same shared pages, or -1. The first has all of those.
    members: Any  # [rows]: where each is in `groups`, flattened, or -1.
    source_states: Any  # [rows]: the recurrent state from which it goes on, or -1 at a sequence's start.
    target_states: Any  # [rows]: where its new state goes, or -1.


def reads_of(shape: CacheShape, pool: int, window: int | None, rows: Rows, tokens: Tokens) -> tuple[Reads, Reads]:
    """What one shard's rows read of their own pages, and its groups of their shared pages, token by token.

    It takes NumPy's arrays too.
    """
    xp, shared = tokens.positions.__array_namespace__(), rows.shared[:, None]
    oldest = xp.maximum(tokens.positions + 1 - (window or shape.longest + 1), 0)
    own_starts = shape.place_of(xp.maximum(oldest, shared), shared)
    own = Reads(rows.tables[:, pool], own_starts, tokens.active * (shape.place_of(tokens.positions, shared) + 1))
    shared_ends = (tokens.active * shared)[rows.groups] * (rows.groups >= 0)[..., None]
    spans = (x.reshape(len(rows.groups), -1) for x in (oldest[rows.groups], shared_ends))
    return own, Reads(rows.tables[rows.groups[:, 0], pool], *spans)

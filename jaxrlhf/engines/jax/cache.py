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
    heads: tuple[int, int]  # The number of key heads, and the size of each.


@dataclass(frozen=True)
class CacheShape:
    """The sizes of one shard's cache."""

    longest: int  # The most tokens of one sequence.
    page: int  # In tokens.
    steps: int  # The most decoding steps in one call. The host assigns pages between calls.
    readers: int = 1  # The most sequences that read their shared pages together.
    pages: int = 1
    sliding_pages: int = 1
    states: int = 1

    @property
    def table_width(self) -> int:
        return self.pages_for(self.longest) + 1  # The last shared page may be part empty.

    def pools(self, a: Architecture) -> list[PoolShape]:
        """The pools of the layers that have keys of their own: that of full attention, and then the sliding one."""
        heads = {n: layer.cached_heads for n, layer in enumerate(a.layers) if not (layer.delta or layer.reuses_keys)}
        has_sliding_pool = (a.window or math.inf) < self.longest or len(set(heads.values())) > 1
        sliding = tuple(layer for layer in heads if has_sliding_pool and layer in a.sliding_layers)
        full = tuple(layer for layer in heads if layer not in sliding)
        pools = []
        if full:
            pools.append(PoolShape(full, None, self.pages, heads[full[0]]))
        if sliding:
            pools.append(PoolShape(sliding, a.window, self.sliding_pages, heads[sliding[0]]))
        return pools

    def pages_for(self, tokens: Any, window: int | None = None) -> Any:
        """The most pages that so many consecutive tokens hold while they decode."""
        pages = -(-tokens // self.page)  # Rounded up.
        return min(pages, math.ceil((window + self.steps) / self.page) + 1) if window else pages

    def place_of(self, position: Any, shared: Any) -> Any:
        """A token's index along its sequence's pages. Own tokens come after the unused end of the last shared page."""
        is_own = position >= shared
        unused = -shared % self.page
        return position + is_own * unused


class State(NamedTuple):
    """One recurrent layer's states. A layer with an indexer has only a history, of that indexer's keys."""

    history: Any  # [shards, states, tokens, channels]: the convolution's last inputs.
    state: Any  # [shards, states, heads, key_dim, value_dim]


class Cache(NamedTuple):
    """The arrays on the devices. Each dict is by the layer's number."""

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

    tables: Any  # [rows, pools, table width]: the page table, which lists a row's pages in order.
    shared: Any  # [rows]: how many tokens its shared pages hold.
    groups: Any  # [groups, readers]: the rows that read the same shared pages, or -1. The first row's table is used.
    members: Any  # [rows]: where each is in `groups`, flattened, or -1.
    source_states: Any  # [rows]: the recurrent state from which it goes on, or -1 at a sequence's start.
    target_states: Any  # [rows]: where its new state goes, or -1.


def reads_of(shape: CacheShape, pool: int, window: int | None, rows: Rows, tokens: Tokens) -> tuple[Reads, Reads]:
    """What one shard's rows read of their own pages, and its groups of their shared pages, token by token.

    It takes NumPy's arrays too.
    """
    xp = tokens.positions.__array_namespace__()
    shared = rows.shared[:, None]
    oldest = xp.maximum(tokens.positions + 1 - (window or shape.longest + 1), 0)  # The first position that it sees.

    own_starts = shape.place_of(xp.maximum(oldest, shared), shared)
    own_tables = rows.tables[:, pool]
    own_ends = tokens.active * (shape.place_of(tokens.positions, shared) + 1)  # An inactive token reads nothing.

    group_count = len(rows.groups)
    shared_ends = (tokens.active * shared)[rows.groups]
    shared_ends = shared_ends * (rows.groups >= 0)[..., None]  # Nor does an empty place in a group.
    shared_starts = oldest[rows.groups]
    shared_tables = rows.tables[rows.groups[:, 0], pool]
    return (
        Reads(own_tables, own_starts, own_ends),
        Reads(shared_tables, shared_starts.reshape(group_count, -1), shared_ends.reshape(group_count, -1)),
    )

"""The paged KV cache on the devices.

Each shard of slots has a pool of pages for its layers with full attention, and one for those with a sliding window. A
page holds consecutive tokens of one sequence, or of the prompt that a group shares. The host keeps the pages that are
to be read side by side, a sequence's own at the start of the pool and the shared ones at its end, so that attention
reads them as plain slices, and nothing else.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxrlhf.models.architecture import Architecture

SWAP_LOOP, STORE_LOOP = "swapped_pages", "stored_pages"  # Their names in profiles and in compiled programs.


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
    burst: int  # The most tokens that a sequence gains before the host sees to its pages again.
    readers: int  # The most sequences that share a page.
    own_chunk: int = 1  # Pages that are read at a time.
    bulk_chunk: int = 0  # A multiple of that.
    shared_chunk: int = 1
    pages: int = 0
    sliding_pages: int = 0
    rows: int = 1  # The sequences that can hold pages, and a recurrent state.
    # Only for episodes of several turns:
    groups: int = 0  # The most prompts that are shared at a time.
    extension: tuple[int, int] = (0, 0)  # The chunks of tokens that one call appends to sequences, and their size.

    def pools(self, a: Architecture) -> list[PoolShape]:
        """For the layers that have keys of their own, stack by stack."""
        heads = {
            layer: (kind.num_kv_heads, kind.head_dim)
            for kind, layers in a.stacks.values()
            for layer in layers
            if not (kind.delta or kind.reuses_keys)
        }
        is_apart = (a.window or math.inf) < self.longest or len(set(heads.values())) > 1
        sliding = tuple(layer for layer in heads if is_apart and layer in a.sliding_layers)
        full = tuple(layer for layer in heads if layer not in sliding)
        pools = (full, None, self.pages), (sliding, a.window, self.sliding_pages)
        return [PoolShape(layers, window, pages, heads[layers[0]]) for layers, window, pages in pools if layers]

    def pages_for(self, tokens: Any, window: int | None = None) -> Any:
        """The most pages that so many consecutive tokens hold at a time."""
        pages = -(-tokens // self.page)
        most = math.ceil((window + self.burst) / self.page) + 1 if window else pages
        return pages - (pages > most) * (pages - most)


class Pool(NamedTuple):
    keys: Any  # [shards, layers, pages, kv_heads, page, head_dim]
    values: Any


class Cache(NamedTuple):
    """All that the mixers keep of the tokens so far."""

    pools: list[Pool]
    states: dict[int, "State"]  # By recurrent layer.


class State(NamedTuple):
    """Of one recurrent layer, for each row or slot."""

    history: Any  # [shards, rows, tokens, channels]: the convolution's last inputs.
    state: Any  # [shards, rows, heads, key_dim, value_dim]


class PageTable(NamedTuple):
    """What the devices are told of a pool before each burst. Each array has the shards as its first axis."""

    swaps: Any  # [pages, 2]: pairs of pages that change places first, in this order.
    swap_count: Any
    own_count: Any  # The pages to read at the pool's start.
    shared_count: Any  # Those at its end.
    readers: Any  # [pages, readers]: the slots that attend to each, or -1.
    first_positions: Any  # [pages]
    own_pages: Any  # [slots, pages of the longest sequence]: each slot's, in order.


class PageLists(NamedTuple):
    """In place of a `PageTable`, for attention in order. A row is a slot, or a chunk of tokens to append."""

    own_pages: Any  # [rows, pages of the longest sequence]
    shared_pages: Any  # [prompts, pages of the longest sequence]
    readers: Any  # [prompts, readers]: the rows that attend to each prompt, or -1.
    places: Any  # [rows]: where each is among those, flattened, or -1.


class NewPages(NamedTuple):
    """Pages to fill from a prefill. Each array has the shards as its first axis."""

    used: Any
    pages: Any  # [new pages]
    sources: Any  # [new pages, page]: where each token is in the shard's part of the microbatch.


class Admission(NamedTuple):
    """Where a prefill's results go."""

    pages: list[NewPages]  # For each pool.
    states: Any  # [shards, rows]: which of the shard's prefilled states each row takes, or -1.


def swap_pages(pool: Pool, table: PageTable) -> Pool:
    """On one device, as is the next."""

    def swap(index: jax.Array, pool: Pool) -> Pool:
        first, second = table.swaps[index]
        # Read before either is written, or the compiler would copy the pool.
        held = jax.lax.optimization_barrier([Pool(*(array[:, page] for array in pool)) for page in (first, second)])
        return _put(_put(pool, second, held[0]), first, held[1])

    with jax.named_scope(SWAP_LOOP):
        return jax.lax.fori_loop(0, table.swap_count, swap, pool)


def store_pages(pool: Pool, prefilled: Pool, new: NewPages) -> Pool:
    """`prefilled` is [the pool's layers, tokens, kv_heads, head_dim]."""

    def store(index: jax.Array, pool: Pool) -> Pool:
        tokens = (array.at[:, new.sources[index]].get(mode="clip") for array in prefilled)
        return _put(pool, new.pages[index], Pool(*(array.swapaxes(1, 2) for array in tokens)))

    with jax.named_scope(STORE_LOOP):
        return jax.lax.fori_loop(0, new.used, store, pool)


def _put(pool: Pool, page: jax.Array, content: Pool) -> Pool:
    return Pool(
        *(jax.lax.dynamic_update_index_in_dim(old, new, page, 1) for old, new in zip(pool, content, strict=True))
    )

"""The sampler's side of layers that select their keys. Each function is for one device.

A token scores the key of every group in its sequence, and then gathers the keys and values of the best groups alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.engines.jax.cache import CacheShape, Rows, Tokens
from jaxrlhf.kernels.products import contract, padded
from jaxrlhf.models.architecture import Architecture, Selection
from jaxrlhf.models.mixers.backend import Index
from jaxrlhf.models.mixers.selection import best_groups, group_scores

_TOKENS_AT_ONCE = 64  # Or one row, if that has more.


class _Row(NamedTuple):
    table: jax.Array
    shared: jax.Array
    positions: jax.Array

    @classmethod
    def all_of(cls, rows: Rows, tokens: Tokens) -> "_Row":
        return cls(rows.tables[:, 0], rows.shared, tokens.positions)

    def locate(self, shape: CacheShape, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The pages that hold these positions of its sequence, and their offsets in those pages."""
        numbers, offsets = jnp.divmod(shape.place_of(positions, self.shared), shape.page)
        return jnp.take(self.table, numbers, mode="clip"), offsets


def select(
    spec: Selection, shape: CacheShape, pool: jax.Array, index: Index, rows: Rows, tokens: Tokens
) -> tuple[jax.Array, jax.Array]:
    """Adds the keys of the groups that these tokens end to the pool, and gives each token's `best_groups`."""
    each = _Row.all_of(rows, tokens)
    pages, offsets = jax.vmap(lambda row: row.locate(shape, row.positions))(each)
    ends_group = tokens.active & ((tokens.positions + 1) % spec.group == 0)
    pages = jnp.where(ends_group, pages, len(pool))
    pool = pool.at[pages.ravel(), offsets.ravel() // spec.group].set(index.key, mode="drop")

    def of_row(row: _Row, queries: jax.Array) -> jax.Array:
        pages, offsets = row.locate(shape, jnp.arange(spec.group - 1, shape.longest, spec.group))
        return best_groups(spec, group_scores(queries, pool[pages, offsets // spec.group]), row.positions)

    return pool, _by_rows(of_row, each, index.query.reshape(*tokens.ids.shape, spec.heads, -1))


def attend_selected(
    group: int, shape: CacheShape, pool: jax.Array, queries: jax.Array, chosen: jax.Array, rows: Rows, tokens: Tokens
) -> jax.Array:
    """`queries` is [rows, tokens of a row, heads, head_dim], and `chosen` is what `select` gave."""
    _, kv_heads, page, width = pool.shape

    def of_row(row: _Row, queries: jax.Array, chosen: jax.Array) -> jax.Array:
        wanted = (chosen[..., None] * group + jnp.arange(group)).reshape(len(chosen), 1, -1)
        own = row.positions[:, None, None]
        pages, offsets = row.locate(shape, jnp.minimum(wanted, own))
        places = (pages * kv_heads + jnp.arange(kv_heads)[:, None]) * page + offsets
        keys, values = jnp.split(pool.reshape(-1, width)[places], 2, axis=-1)
        by_key_head = queries.reshape(len(queries), kv_heads, -1, queries.shape[-1])
        scores = contract("thqd,thkd->thqk", by_key_head, keys, jnp.float32)
        weights = jax.nn.softmax(scores, where=(wanted <= own)[:, None])
        return contract("thqk,thkd->thqd", weights.astype(values.dtype), values).reshape(queries.shape)

    return _by_rows(of_row, _Row.all_of(rows, tokens), queries, chosen)


def selecting_bytes(a: Architecture, shape: CacheShape, itemsize: int) -> int:
    """Roughly the memory that one layer needs for the tokens that it handles at once."""
    specs = (layer.selection_among(shape.longest) for layer in a.layers)
    spec = next((each for each in specs if each), None)
    if spec is None:
        return 0
    gathered = (spec.kept + 1) * spec.group * 2 * a.num_kv_heads * a.head_dim * itemsize
    scored = shape.longest // spec.group * (spec.head_dim * itemsize + 4 * spec.heads)
    return max(_TOKENS_AT_ONCE, shape.page) * max(2 * gathered, scored)


def _by_rows(fn: Callable[..., jax.Array], each: _Row, *per_row: jax.Array) -> jax.Array:
    """Maps `fn` over the rows, a few at a time. The last batch is padded, so no row's rounding depends on its place."""
    count, size = each.positions.shape
    at_once = min(max(_TOKENS_AT_ONCE // size, 1), count)
    arguments = jax.tree.map(lambda x: padded(x, 0, at_once), (each, *per_row))
    return jax.lax.map(lambda own: fn(*own), arguments, batch_size=at_once)[:count]

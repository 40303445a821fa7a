"""Which groups of keys a token selects.

A group is known by its number along the token's own sequence, and its key is that of its last token. So a branch of a
packed sequence selects as it would alone, and as the sampler does.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.attention.patterns import Pattern, Places, Visits
from jaxrlhf.kernels.products import contract, padded
from jaxrlhf.models.architecture import Selection


def group_scores(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """The indexer's scores, as [queries, keys]."""
    return jax.nn.relu(contract("qhd,kd->qhk", queries, keys, jnp.float32)).sum(1)


def best_groups(spec: Selection, scores: jax.Array, positions: jax.Array) -> jax.Array:
    """From [queries, groups] to the numbers of the best complete groups, and of the one that is still open.

    Of equal scores, the earlier group wins. Where too few are complete, a group in the future fills up.
    """
    open_group = (positions[:, None] + 1) // spec.group
    is_complete = jnp.arange(scores.shape[1]) < open_group
    _, best = jax.lax.top_k(jnp.where(is_complete, scores, -jnp.inf), spec.kept)
    return jnp.hstack([jnp.where(best < open_group, best, open_group + 1), open_group])


def skipped_groups(
    spec: Selection,
    block: int,
    first: Any,
    query: jax.Array,
    key: jax.Array,
    positions: jax.Array,
    subtree_ends: jax.Array,
) -> jax.Array:
    """The groups that each query skips, as `Pattern.mask` takes them. The queries are the tokens from `first` on."""
    count = len(query)
    groups = len(positions) // spec.group + 1

    def in_blocks(x: jax.Array) -> jax.Array:
        return padded(x, 0, block).reshape(-1, block, *x.shape[1:])

    own = (jax.lax.dynamic_slice_in_dim(x, first, count) for x in (positions, subtree_ends))
    query_places = Places.in_blocks(block, *own)
    query_places = query_places._replace(indices=query_places.indices + first)
    # The tokens that end a group are moved to the front. No query sees the others, so their blocks are not visited.
    ends_group = (positions + 1) % spec.group == 0
    order = jnp.argsort(~ends_group)
    keys = in_blocks(key[order])
    key_places = Places(*map(in_blocks, (order, positions[order], (subtree_ends * ends_group)[order])))

    def of_block(scanned: tuple[jax.Array, Places, Visits]) -> jax.Array:
        # Otherwise JAX would move what follows from the places out of the scan over layers, and keep it for all blocks.
        queries, places, visits = jax.lax.optimization_barrier(scanned)

        def add(turn: jax.Array, scores: jax.Array) -> jax.Array:
            visited = key_places.at(visits.order[turn])
            found = jnp.where(Pattern().mask(places, visited), group_scores(queries, keys[visits.order[turn]]), 0)
            return scores.at[visited.positions // spec.group].max(found.T)

        scores = jax.lax.fori_loop(0, visits.counts, add, jnp.zeros((groups, block)))
        chosen = best_groups(spec, scores.T, places.positions)
        skipped = jnp.ones((block, groups), bool).at[jnp.arange(block)[:, None], chosen].set(False, mode="drop")
        return jnp.packbits(skipped, axis=1, bitorder="little")

    visits = Visits.of(Pattern().live(query_places, key_places))
    return jax.lax.collapse(jax.lax.map(of_block, (in_blocks(query), query_places, visits)), 0, 2)[:count]

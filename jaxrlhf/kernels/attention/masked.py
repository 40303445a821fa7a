"""Splash attention and cuDNN's take the mask as an array. They get one chunk of queries at a time, so that no array
is [tokens, tokens].
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.attention.patterns import KEPT, Places
from jaxrlhf.kernels.products import padded

TILE = 128  # The tile size of both kernels.
_CHUNK = 1024


def is_kernel_output(primitive: Any, *_: Any, name: str = "", **__: Any) -> bool:
    """A checkpoint policy, by which no kernel runs again in the backward pass. cuDNN's output cannot be named."""
    return (primitive.name, name) == ("name", KEPT) or primitive.name == "dot_product_attention_fwd_wrapper"


def chunk_size(tokens: int) -> int:
    return min(round_up(tokens, TILE), _CHUNK)


def by_chunks(fused: Callable[..., jax.Array], *arrays: jax.Array, skipped: jax.Array | None) -> jax.Array:
    """`fused` takes a chunk's queries, all keys and values, and the arguments of `Pattern.mask`."""
    *qkv, positions, subtree_ends = arrays
    tokens = len(positions)
    size = chunk_size(tokens)
    places = Places.in_blocks(size, positions, subtree_ends)
    query, key, value = (padded(x, 0, size) for x in qkv)

    # Without the checkpoint, the backward pass would keep every chunk's mask.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=is_kernel_output)
    def of_chunk(scanned: tuple[jax.Array, Places, jax.Array | None]) -> jax.Array:
        queries, own_places, own_skipped = scanned
        return fused(queries, key, value, own_places, Places(*(array.ravel() for array in places)), own_skipped)

    chunks = query.reshape(-1, size, *query.shape[1:])
    if skipped is not None:
        skipped = padded(skipped, 0, size).reshape(len(chunks), size, -1)
    return jax.lax.map(of_chunk, (chunks, places, skipped)).reshape(query.shape)[:tokens]

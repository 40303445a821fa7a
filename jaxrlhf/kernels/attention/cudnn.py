"""cuDNN's attention, for NVIDIA GPUs other than Hopper. It takes neither sinks nor a cap on scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.kernels.attention.masked import by_chunks, chunk_size
from jaxrlhf.kernels.attention.patterns import Pattern, Places
from jaxrlhf.runtime.platform import Platform


def block_sizes(tokens: int, platform: Platform) -> tuple[int, int]:
    return chunk_size(tokens), 1


def attend(
    pattern: Pattern, platform: Platform, *arrays: jax.Array, sinks: None, skipped: jax.Array | None
) -> jax.Array:
    return by_chunks(functools.partial(_of_chunk, pattern), *arrays, skipped=skipped)


def _of_chunk(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, queries: Places, keys: Places, skipped: Any
) -> jax.Array:
    """cuDNN skips only what lies past a length, so the keys that any of these queries sees are moved to the front."""
    [live] = pattern.live(queries.at(None), keys.at(np.s_[:, None]))
    tokens = len(live)
    [chosen] = jnp.nonzero(live, size=tokens, fill_value=tokens)

    def front(x: jax.Array) -> jax.Array:
        # Filling also drops the gradient past the length, which cuDNN need not write.
        return x.at[chosen].get(mode="fill", fill_value=0, indices_are_sorted=True)

    return jax.nn.dot_product_attention(
        query,
        front(key),
        front(value),
        mask=pattern.mask(queries, Places(*map(front, keys)), skipped)[None, None],
        key_value_seq_lengths=live.sum(dtype=jnp.int32)[None],
        scale=1.0,
        implementation="cudnn",
    )

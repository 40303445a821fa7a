"""Draws the next token from logits."""

import math

import jax
import jax.numpy as jnp


def draw(logits: jax.Array, key: jax.Array, greedy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One token from [vocabulary] logits, and its log-probability.

    It draws a block of the vocabulary and then a token within it. That is the same distribution as drawing once, for
    twice the vocabulary's square root in random numbers.
    """
    size = 1 << math.ceil(math.log2(len(logits)) / 2)
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    peaks = blocks.max(-1)
    masses = jnp.log(jnp.exp(blocks - peaks.max()).sum(-1)) + peaks.max()
    block_key, token_key = jax.random.split(key)
    block = jnp.where(greedy, peaks.argmax(), jax.random.categorical(block_key, masses))
    token = jnp.where(greedy, blocks[block].argmax(), jax.random.categorical(token_key, blocks[block]))
    return block * size + token, blocks[block, token] - jax.nn.logsumexp(masses)

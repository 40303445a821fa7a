"""Draws the next token from logits."""

import math

import jax
import jax.numpy as jnp


def truncate(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Sets [slots, vocabulary] logits to -inf outside the top k, and then outside the top p of what is left."""
    top_p = None if top_p == 1 else top_p
    if top_k is None and top_p is None:
        return logits
    best = -jnp.sort(-logits) if top_k is None else jax.lax.top_k(logits, min(top_k, logits.shape[-1]))[0]
    if top_p is not None:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities, axis=-1) - probabilities < top_p, best, jnp.inf)
    return jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)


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

"""Top-k and top-p, for the sampler and for a trainer that follows it."""

import jax
import jax.numpy as jnp

Truncation = tuple[int | None, float | None]  # top_k and top_p


def truncate(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Sets [..., vocabulary] logits to -inf outside the top k, and then outside the top p of what is left."""
    top_p = None if top_p == 1 else top_p
    if top_k is None and top_p is None:
        return logits
    best = logits if top_k is None else jax.lax.top_k(logits, min(top_k, logits.shape[-1]))[0]
    lowest = best.min(-1, keepdims=True) if top_p is None else _nucleus_floor(best, top_p)
    return jnp.where(logits >= lowest, logits, -jnp.inf)


def _nucleus_floor(logits: jax.Array, top_p: float) -> jax.Array:
    """The highest logit that has `top_p` of the probability at or above it.

    It is found bit by bit, in 32 sums, which is far less work than sorting a vocabulary.
    """
    probabilities, bits = jax.nn.softmax(logits), jax.lax.bitcast_convert_type(logits.astype(jnp.float32), jnp.uint32)
    ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))  # In the order of the floats.

    def try_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
        raised = floor | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        return jnp.where(probabilities.sum(-1, where=ranks >= raised, keepdims=True) >= top_p, raised, floor)

    floor = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[..., :1]))
    return logits.min(-1, where=ranks >= floor, initial=jnp.inf, keepdims=True)


def cutoff(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Halfway between the last logit kept and the first dropped, so that it parts them if they are rounded anew."""
    kept = truncate(logits, top_k, top_p) > -jnp.inf
    return (logits.min(-1, where=kept, initial=jnp.inf) + logits.max(-1, where=~kept, initial=-jnp.inf)) / 2

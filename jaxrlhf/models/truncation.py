"""Top-k and top-p, for the sampler and for a trainer that follows it."""

import jax
import jax.numpy as jnp

Truncation = tuple[int | None, float | None]  # top_k and top_p


def truncate(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Sets [..., vocabulary] logits to -inf outside the top k, and then outside the top p of what is left."""
    top_p = None if top_p == 1 else top_p
    if top_k is None and top_p is None:
        return logits
    best = -jnp.sort(-logits) if top_k is None else jax.lax.top_k(logits, min(top_k, logits.shape[-1]))[0]
    if top_p is not None:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities, axis=-1) - probabilities < top_p, best, jnp.inf)
    return jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)


def cutoff(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Halfway between the last logit kept and the first dropped, so that it parts them if they are rounded anew."""
    kept = truncate(logits, top_k, top_p) > -jnp.inf
    return (logits.min(-1, where=kept, initial=jnp.inf) + logits.max(-1, where=~kept, initial=-jnp.inf)) / 2

"""The gated delta rule: token by token for decoding, and in chunks for all else. It computes in float32.

Each head has a [key_dim, value_dim] state S. A token decays it, writes to it, and reads it:
S <- decay S,  S <- S + k (beta (v - k S)),  output = q S.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.products import contract


class DeltaInputs(NamedTuple):
    """The first three end in [heads, dim], and the others in [heads]."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    beta: jax.Array

    def only(self, active: jax.Array) -> "DeltaInputs":
        """These inputs, changed so that tokens that are not active leave the state exactly as it is."""
        log_decay, beta = (jnp.where(active[..., None], x, 0) for x in (self.log_decay, self.beta))
        return self._replace(log_decay=log_decay, beta=beta)


def delta_step(state: jax.Array, token: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """The next state and the output. The old state is read once for the key and the query, to save bandwidth."""
    decay = jnp.exp(token.log_decay)[..., None]
    both = contract("...nk,...kv->...nv", jnp.stack([token.key, token.query], -2), state)
    both = jax.lax.optimization_barrier(both)  # Otherwise the compiler transposes the product.
    held, read = (decay * part for part in jnp.unstack(both, axis=-2))
    written = token.beta[..., None] * (token.value - held)
    output = read + (token.query * token.key).sum(-1, keepdims=True) * written
    return decay[..., None] * state + token.key[..., None] * written[..., None, :], output


class ChunkTerms(NamedTuple):
    """What does not depend on the state S at which a piece begins. Each is [chunks, heads, tokens, ...].

    A piece is some consecutive tokens of a chunk, each of which follows the one before it in its sequence.
    """

    value: jax.Array  # The tokens write `value - erase @ S`.
    erase: jax.Array
    query: jax.Array  # Decayed from the piece's beginning.
    key: jax.Array  # Decayed to its end.
    decay: jax.Array  # From its beginning.


def chunk_terms(inputs: DeltaInputs, sees: jax.Array) -> tuple[ChunkTerms, jax.Array]:
    """The terms, and the scores by which a token reads what its piece has written so far (the WY form).

    `inputs` are [chunks, tokens, ...], and `sees` is [chunks, tokens, tokens]: itself and those before it in its piece.
    """
    query, key, value, log_decay, beta = (x.swapaxes(1, 2) for x in inputs)
    earlier = sees & ~jnp.eye(sees.shape[-1], dtype=bool)
    from_start = contract("cij,chj->chi", sees.astype(jnp.float32), log_decay)
    to_end = contract("cij,chi->chj", earlier.astype(jnp.float32), log_decay)
    between = jnp.exp(jnp.where(sees[:, None], from_start[..., None] - from_start[..., None, :], -jnp.inf))
    overlaps = jnp.where(earlier[:, None], beta[..., None] * contract("chik,chjk->chij", key, key) * between, 0)
    decay = jnp.exp(from_start)
    wanted = beta[..., None] * jnp.concatenate([value, decay[..., None] * key], axis=-1)
    solved = _product(_inverse(overlaps), wanted)
    value, erase = jnp.split(solved, [value.shape[-1]], axis=-1)
    terms = ChunkTerms(value, erase, decay[..., None] * query, jnp.exp(to_end)[..., None] * key, decay)
    return terms, contract("chik,chjk->chij", query, key) * between


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """The inverse of I + `lower`, a strictly lower triangular matrix, built from ever larger diagonal blocks.

    Products suit accelerators, and on a CPU, JAX's triangular solve can wait forever for its own threads.
    """
    size = lower.shape[-1]
    index = jnp.arange(size)
    apart = index[:, None] ^ index  # Its highest bit is the size of the two blocks that an entry joins.
    inverse = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse


@_inverse.defjvp
def _inverse_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_product(_product(inverse, *tangents), inverse)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return contract("chij,chjk->chik", left, right)


class Passage(NamedTuple):
    """What tokens write to the state, and what they read from it."""

    written: jax.Array  # [..., heads, tokens, value_dim]
    read: jax.Array  # Likewise: from the state at which their piece began.

    def outputs(self, scores: jax.Array) -> jax.Array:
        """The rule's outputs, as [chunks, tokens, heads, value_dim]."""
        return (self.read + _product(scores, self.written)).swapaxes(1, 2)


def through_piece(
    state: jax.Array, terms: ChunkTerms, first: jax.Array | int, last: jax.Array | int
) -> tuple[jax.Array, Passage]:
    """For one chunk's terms: the state after the piece, and its passage, which is 0 for the chunk's other tokens."""
    tokens = jnp.arange(terms.decay.shape[-1])
    inside = ((first <= tokens) & (tokens <= last))[:, None]
    written = jnp.where(inside, terms.value - contract("htk,hkv->htv", terms.erase, state), 0)
    read = jnp.where(inside, contract("htk,hkv->htv", terms.query, state), 0)
    state = terms.decay[:, last, None, None] * state + contract("htk,htv->hkv", terms.key, written)
    return state, Passage(written, read)

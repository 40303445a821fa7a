"""The gated delta rule over one packed sequence, which is a tree.

It is cut into pieces: at each chunk's end, where a sequence begins, and after a token at which sequences part. A
piece starts from the state of its parent's piece, so nothing crosses between sequences, and all that share a prompt
start from its final state. JAX cannot differentiate a loop of unknown length, hence the custom gradient.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.batching.shapes import RECURRENT_SPACING, most_sequences
from jaxrlhf.models.mixers.delta_rule import ChunkTerms, DeltaInputs, Passage, chunk_terms, through_piece

# The loop's name in profiles and in compiled programs. The number of chunks is appended, for `plan`.
PIECE_LOOP = "delta_pieces_"
_CHUNK = 64
_START = 0  # The stored state that is empty.
_UNUSED = 1  # The stored state that takes the results from which no piece continues.


class _Pieces(NamedTuple):
    number: jax.Array  # The number of pieces in use. The other fields have a place for each token.
    firsts: jax.Array
    lasts: jax.Array
    sources: jax.Array  # Among the stored states.
    results: jax.Array


def delta_over_tree(inputs: DeltaInputs, parents: jax.Array, used: jax.Array) -> jax.Array:
    """The outputs, [tokens, heads, value_dim]."""
    tokens = len(parents)
    chunk = min(_CHUNK, tokens)
    padding = -tokens % chunk
    parents = jnp.pad(parents, (0, padding), constant_values=-1)
    index = jnp.arange(tokens + padding)
    follows = (parents >= 0) & (parents == index - 1)
    forked = jnp.where((parents >= 0) & ~follows, parents, len(index))
    forks = jnp.zeros(len(index), bool).at[forked].set(True, mode="drop")
    is_first = ~follows | (index % chunk == 0) | jnp.roll(forks, 1)
    is_last = jnp.roll(is_first, -1)
    is_stored = is_last & (forks | jnp.roll(follows, -1))
    places = jnp.where(is_stored, _UNUSED + is_stored.cumsum(), _UNUSED)
    firsts, lasts = (jnp.flatnonzero(flags, size=len(index)) for flags in (is_first, is_last))
    sources = jnp.where(parents[firsts] < 0, _START, places[parents[firsts]])
    pieces = _Pieces((is_first[:tokens] & used).sum(), firsts, lasts, sources, places[lasts])

    def in_chunks(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, padding), *[(0, 0)] * (x.ndim - 1))).reshape(-1, chunk, *x.shape[1:])

    piece = is_first.cumsum().reshape(-1, chunk)
    terms, scores = chunk_terms(jax.tree.map(in_chunks, inputs), jnp.tril(piece[..., None] == piece[:, None]))
    stored = 2 + len(piece) + most_sequences(tokens, RECURRENT_SPACING)
    passage = _through_pieces(stored, terms, pieces)
    return passage.outputs(scores).reshape(-1, *inputs.value.shape[1:])[:tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _through_pieces(stored: int, terms: ChunkTerms, pieces: _Pieces) -> Passage:
    return _forward(stored, terms, pieces)[0]


def _forward(stored: int, terms: ChunkTerms, pieces: _Pieces) -> tuple[Passage, Any]:
    def advance(number: jax.Array, carried: tuple[jax.Array, Passage]) -> tuple[jax.Array, Passage]:
        states, passage = carried
        chunk, through = _piece(terms, pieces, number)
        state, own = through(_read(states, pieces.sources[number]), _read(terms, chunk))
        states = jax.lax.dynamic_update_index_in_dim(states, state, pieces.results[number], 0)
        return states, _add(passage, chunk, own)

    _, heads, _, key_dim = terms.key.shape
    states = jnp.zeros((stored, heads, key_dim, terms.value.shape[-1]))
    nothing = jnp.zeros_like(terms.value)
    states, passage = _over_pieces(terms, pieces, advance, (states, Passage(nothing, nothing)))
    return passage, (terms, pieces, states)


def _backward(_: int, saved: Any, d_passage: Passage) -> tuple[ChunkTerms, None]:
    terms, pieces, states = saved

    def retreat(turn: jax.Array, carried: tuple[jax.Array, ChunkTerms]) -> tuple[jax.Array, ChunkTerms]:
        d_states, d_terms = carried
        number = pieces.number - 1 - turn
        chunk, through = _piece(terms, pieces, number)
        source = pieces.sources[number]
        _, pull_back = jax.vjp(through, _read(states, source), _read(terms, chunk))
        d_state, d_own = pull_back((_read(d_states, pieces.results[number]), _read(d_passage, chunk)))
        return _add(d_states, source, d_state), _add(d_terms, chunk, d_own)

    zeros = jax.tree.map(jnp.zeros_like, (states, terms))
    _, d_terms = _over_pieces(terms, pieces, retreat, zeros)
    return d_terms, None


def _piece(terms: ChunkTerms, pieces: _Pieces, number: jax.Array) -> tuple[jax.Array, Any]:
    """A piece's chunk, and the function that takes a state through the piece."""
    size = terms.decay.shape[-1]
    chunk, first = jnp.divmod(pieces.firsts[number], size)
    return chunk, functools.partial(through_piece, first=first, last=pieces.lasts[number] % size)


def _over_pieces(terms: ChunkTerms, pieces: _Pieces, body: Any, start: Any) -> Any:
    with jax.named_scope(f"{PIECE_LOOP}{len(terms.decay)}"):
        return jax.lax.fori_loop(0, pieces.number, body, start)


def _read(arrays: Any, index: jax.Array) -> Any:
    """Indexes each array behind a barrier. Otherwise the compiler would copy one that is both read and written."""
    return jax.lax.optimization_barrier(jax.tree.map(lambda x: x[index], arrays))


def _add(arrays: Any, index: jax.Array, parts: Any) -> Any:
    return jax.tree.map(
        lambda x, part: jax.lax.dynamic_update_index_in_dim(x, x[index] + part, index, 0), arrays, parts
    )


_through_pieces.defvjp(_forward, _backward)

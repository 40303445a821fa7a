"""The recurrent layers' side of decoding. Each sequence has one state, which stays in its row between bursts."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf.models.layers import take_tokens
from jaxrlhf.models.mixers.delta_rule import DeltaInputs, chunk_terms, through_piece
from jaxrlhf.rollout.jax.cache import State

States = dict[int, State]

# A prefill gives a state for every sequence that its line may hold, and each is as large as thousands of keys.
PREFILL_SPACING = 128


def replaced(states: States, others: States, sources: jax.Array) -> States:
    """Each row takes the one of `others` that `sources` names, or keeps its own at -1."""
    return jax.tree.map(lambda own, other: _where(sources >= 0, take_tokens(other, sources), own), states, others)


def in_slots(states: States, rows: jax.Array, positions: jax.Array) -> States:
    """A prompt of one token has had no prefill."""
    return jax.tree.map(lambda own: _where(positions > 0, take_tokens(own, rows), 0), states)


def back_in_rows(states: States, of_slots: States, rows: jax.Array, active: jax.Array) -> States:
    if not states:
        return states
    count = next(iter(states.values())).state.shape[1]
    holds = active[:, None] & (rows[:, None] == jnp.arange(count)[:, None])  # [shards, rows, slots]
    return replaced(states, of_slots, jnp.where(holds.any(-1), holds.argmax(-1), -1))


def step_history(history: jax.Array, x: jax.Array, active: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    window = jnp.concatenate([history, x[:, :, None]], axis=2)
    return _where(active, window[:, :, 1:], history), list(jnp.unstack(window, axis=2))


def extend_history(history: jax.Array, rows: jax.Array, active: jax.Array, x: jax.Array) -> tuple[jax.Array, Any]:
    """On one device, as is the next. The tokens are chunks, each of one row, and a row's chunks are in order."""
    kept = history.shape[1]

    def extend(history: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, list[jax.Array]]:
        row, count, own = chunk
        window = jnp.concatenate([history[row], own])
        recent = [window[start : start + len(own)] for start in range(kept + 1)]
        return history.at[row].set(jax.lax.dynamic_slice_in_dim(window, count, kept)), recent

    chunks = rows, active.reshape(len(rows), -1).sum(1), x.reshape(len(rows), -1, x.shape[-1])
    history, recent = jax.lax.scan(extend, history, chunks)
    return history, [part.reshape(x.shape) for part in recent]


def extend_state(states: jax.Array, rows: jax.Array, active: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, Any]:
    size = len(active) // len(rows)
    chunks = jax.tree.map(lambda x: x.reshape(len(rows), size, *x.shape[1:]), inputs.only(active))
    terms, scores = chunk_terms(chunks, jnp.tril(jnp.ones((len(rows), size, size), bool)))

    def extend(states: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        row, own = chunk
        state, passage = through_piece(jax.lax.optimization_barrier(states[row]), own, 0, size - 1)
        return states.at[row].set(state), passage

    states, passage = jax.lax.scan(extend, states, (rows, terms))
    return states, passage.outputs(scores).reshape(inputs.value.shape)


def _where(by_row: jax.Array, chosen: jax.Array, other: Any) -> jax.Array:
    return jnp.where(by_row.reshape(*by_row.shape, *[1] * (chosen.ndim - by_row.ndim)), chosen, other)

"""The recurrent layers' side of the sampler. A row goes on from one state of the pool, and leaves another."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf.engines.jax.cache import Rows, State
from jaxrlhf.models.layers import take_tokens
from jaxrlhf.models.mixers.delta_rule import DeltaInputs, chunk_terms, through_piece

States = dict[int, State]


def into_slots(states: States, rows: Rows) -> States:
    """Each slot's state from the pool, or zeros at a sequence's start."""

    def of_slots(pool: jax.Array) -> jax.Array:
        return _where(rows.source_states >= 0, take_tokens(pool, rows.source_states), 0)

    return jax.tree.map(of_slots, states)


def back_from_slots(states: States, of_slots: States, rows: Rows) -> States:
    """The pool, with each slot's new state written to its target."""
    return jax.tree.map(lambda pool, new: jax.vmap(_put)(pool, rows.target_states, new), states, of_slots)


def step_history(history: jax.Array, x: jax.Array, active: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """For one decoding step: the new history, and the recent inputs from the oldest up to `x`."""
    window = jnp.concatenate([history, x[:, :, None]], axis=2)
    return _where(active, window[:, :, 1:], history), list(jnp.unstack(window, axis=2))


def extend_history(history: jax.Array, rows: Rows, active: jax.Array, x: jax.Array) -> tuple[jax.Array, Any]:
    """The same for prefill, on one device. The rows are chunks, and one may go on from an earlier one."""
    kept = history.shape[1]

    def extend(history: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, list[jax.Array]]:
        source, target, count, own = chunk
        window = jnp.concatenate([_taken(history, source), own])
        recent = [window[start : start + len(own)] for start in range(kept + 1)]
        return _put(history, target, jax.lax.dynamic_slice_in_dim(window, count, kept)), recent

    chunks = rows.source_states, rows.target_states, active.sum(1), x.reshape(*active.shape, -1)
    history, recent = jax.lax.scan(extend, history, chunks)
    return history, [part.reshape(x.shape) for part in recent]


def extend_state(states: jax.Array, rows: Rows, active: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, Any]:
    """Runs the delta rule over prefill's chunks, on one device. Gives the new pool, and the tokens' outputs."""
    count, size = active.shape
    chunks = jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), inputs.only(active.ravel()))
    terms, scores = chunk_terms(chunks, jnp.tril(jnp.ones((count, size, size), bool)))

    def extend(states: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        source, target, own = chunk
        state, passage = through_piece(_taken(states, source), own, 0, size - 1)
        return _put(states, target, state), passage

    states, passage = jax.lax.scan(extend, states, (rows.source_states, rows.target_states, terms))
    return states, passage.outputs(scores).reshape(inputs.value.shape)


def _taken(pool: jax.Array, source: jax.Array) -> jax.Array:
    state = jnp.where(source >= 0, pool[source], 0)
    return jax.lax.optimization_barrier(state)  # Without the barrier, the pool would be copied.


def _put(pool: jax.Array, target: jax.Array, new: jax.Array) -> jax.Array:
    return pool.at[target].set(new, mode="drop", wrap_negative_indices=False)


def _where(by_row: jax.Array, chosen: jax.Array, other: Any) -> jax.Array:
    """`jnp.where`, with a condition that has only the leading axes."""
    trailing = (1,) * (chosen.ndim - by_row.ndim)
    return jnp.where(by_row.reshape(*by_row.shape, *trailing), chosen, other)

"""The one log-probability function.

It goes through the targets in chunks, so that [targets, vocabulary] never exists whole, in the backward pass either,
and it stops after the last chunk in use. JAX cannot differentiate a loop of unknown length, hence the custom gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.models.layers import contract, project, softcap

CHUNK_LOOP = "logit_chunks"  # Its name in profiles and in compiled programs.


def scaled_logits(
    hidden: jax.Array, weight: jax.Array, temperature: float, cap: float | None, arranged: bool = False
) -> jax.Array:
    return softcap(project(hidden, weight, jnp.float32, arranged=arranged), cap) / temperature


def chunked_logprobs(
    hidden: jax.Array,  # [shards, targets, hidden]
    weight: jax.Array,  # [vocabulary, hidden]
    labels: jax.Array,  # [shards, targets]
    mask: jax.Array,  # [shards, targets], with the used slots first
    *,
    temperature: float,
    cap: float | None,
    chunk: int,
    arranged: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Each label's log-probability and each distribution's entropy, in float32, and 0 where the mask is off."""
    targets = labels.shape[1]
    chunk = min(chunk, targets)
    padding = ((0, 0), (0, -targets % chunk))
    chunks = (mask.sum(1).max() + chunk - 1) // chunk
    settings = Settings(temperature, cap, chunk, arranged)
    results = _logprobs(settings, jnp.pad(hidden, (*padding, (0, 0))), weight, jnp.pad(labels, padding), chunks)
    logprobs, entropy = (jnp.where(mask, result[:, :targets], 0) for result in results)
    return logprobs, entropy


class Settings(NamedTuple):
    temperature: float
    cap: float | None
    chunk: int
    arranged: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(settings: Settings, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _forward(settings, *arrays)[0]


def _forward(
    settings: Settings, hidden: jax.Array, weight: jax.Array, labels: jax.Array, chunks: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    temperature, cap, chunk, arranged = settings

    def add_chunk(index: jax.Array, results: jax.Array) -> jax.Array:
        part = _chunk_reader(index, chunk)
        logits = scaled_logits(part(hidden), weight, temperature, cap, arranged)
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        exponentials = jnp.exp(shifted)
        total = exponentials.sum(-1)
        logprobs = jnp.take_along_axis(logits, part(labels)[..., None], -1, mode="clip")[..., 0] - peak - jnp.log(total)
        entropy = jnp.log(total) - (exponentials * shifted).sum(-1) / total
        found = jnp.stack([logprobs, entropy, peak + jnp.log(total)])
        return jax.lax.dynamic_update_slice_in_dim(results, found, index * chunk, axis=2)

    logprobs, entropy, log_totals = _over_chunks(chunks, add_chunk, jnp.zeros((3, *labels.shape)))
    return (logprobs, entropy), (hidden, weight, labels, chunks, entropy, log_totals)


def _backward(settings: Settings, kept: Any, cotangents: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    temperature, cap, chunk, arranged = settings
    hidden, weight, labels, chunks, entropy, log_totals = kept

    def add_chunk(index: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        part = _chunk_reader(index, chunk)
        logits = scaled_logits(part(hidden), weight, temperature, cap, arranged)
        d_logprob, d_entropy = (part(cotangent)[..., None] for cotangent in cotangents)
        all_logprobs = logits - part(log_totals)[..., None]
        is_label = part(labels)[..., None] == jnp.arange(logits.shape[-1])
        d_logits = d_logprob * is_label - jnp.exp(all_logprobs) * (
            d_logprob + d_entropy * (all_logprobs + part(entropy)[..., None])
        )
        slope = 1 if cap is None else 1 - jnp.square(logits * temperature / cap)
        d_logits = (d_logits * slope / temperature).astype(hidden.dtype)
        if arranged:  # As in `project`.
            d_logits = jax.lax.optimization_barrier(d_logits)
        d_chunk = contract("stv,vh->sth", d_logits, weight)
        d_hidden = jax.lax.dynamic_update_slice_in_dim(gradients[0], d_chunk, index * chunk, axis=1)
        d_weight = contract("stv,sth->vh", d_logits, part(hidden), jnp.float32)
        return d_hidden, gradients[1] + d_weight

    d_hidden, d_weight = _over_chunks(chunks, add_chunk, (jnp.zeros_like(hidden), jnp.zeros(weight.shape)))
    return d_hidden, d_weight.astype(weight.dtype), None, None


def _over_chunks(chunks: jax.Array, add_chunk: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    with jax.named_scope(CHUNK_LOOP):
        return jax.lax.fori_loop(0, chunks, add_chunk, start)


def _chunk_reader(index: jax.Array, chunk: int) -> Callable[[jax.Array], jax.Array]:
    return lambda array: jax.lax.dynamic_slice_in_dim(array, index * chunk, chunk, axis=1)


_logprobs.defvjp(_forward, _backward)

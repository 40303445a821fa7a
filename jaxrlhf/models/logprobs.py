"""The one log-probability function.

It goes through the targets in chunks, so that [targets, vocabulary] never exists whole, in the backward pass either,
and it stops after the last chunk in use. JAX cannot differentiate a loop of unknown length, hence the custom gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf.kernels.products import contract, padded, project
from jaxrlhf.kernels.softmax import softcap
from jaxrlhf.models.truncation import Truncation, cutoff
from jaxrlhf.runtime.mesh import constrain

CHUNK_LOOP = "logit_chunks"  # Its name in profiles and in compiled programs.
_DROPPED = -1e9  # Not -inf, which would make 0 x log 0 a NaN.

_Reader = Callable[[jax.Array], jax.Array]


def scaled_logits(
    hidden: jax.Array, weight: jax.Array, temperature: float, cap: float | None, arranged: bool = False
) -> jax.Array:
    return softcap(project(hidden, weight, jnp.float32, arranged=arranged), cap) / temperature


class Unembedding(NamedTuple):
    """What a model's logits are made from."""

    hidden: jax.Array  # [shards, targets, hidden]
    weight: jax.Array  # [vocabulary, hidden]


class Settings(NamedTuple):
    temperature: float
    cap: float | None
    chunk: int
    arranged: bool = False
    truncation: Truncation | None = None
    teacher_cap: float | None = None
    mesh: Mesh | None = None


class TargetStatistics(NamedTuple):
    """Each [shards, targets], in float32."""

    logprobs: jax.Array  # Of the labels.
    entropy: jax.Array
    teacher_kl: jax.Array | None = None  # KL(model || teacher), over the whole vocabulary.


def chunked_logprobs(
    model: Unembedding,
    labels: jax.Array,  # [shards, targets]
    mask: jax.Array,  # [shards, targets], with the used slots first in each device's part
    settings: Settings,
    teacher: Unembedding | None = None,
) -> TargetStatistics:
    """All are 0 where the mask is off. No gradient reaches the teacher.

    With a truncation, the log-probabilities and the entropy are those of what it keeps, and it always keeps the label.
    """
    parts = settings.mesh.shape["sequence"] if settings.mesh else 1
    targets = labels.shape[1] // parts
    chunk = min(settings.chunk, targets)

    def in_parts(x: jax.Array) -> jax.Array:
        """Each device's part of a shard becomes a shard, of whole chunks."""
        return padded(_placed(settings, x.reshape(-1, targets, *x.shape[2:]), "parts"), 1, chunk)

    chunks = (in_parts(mask).sum(1).max() + chunk - 1) // chunk
    labels = in_parts(labels)
    if teacher:
        teacher = teacher._replace(hidden=in_parts(teacher.hidden))
    fixed = _Fixed(labels, chunks, teacher)
    model = model._replace(hidden=in_parts(model.hidden))
    found = _statistics(settings._replace(chunk=chunk), model, jax.lax.stop_gradient(fixed))
    return jax.tree.map(lambda values: jnp.where(mask, values[:, :targets].reshape(mask.shape), 0), found)


class _Fixed(NamedTuple):
    labels: jax.Array
    chunks: jax.Array
    teacher: Unembedding | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _statistics(settings: Settings, model: Unembedding, fixed: _Fixed) -> TargetStatistics:
    return _forward(settings, model, fixed)[0]


def _forward(settings: Settings, model: Unembedding, fixed: _Fixed) -> tuple[TargetStatistics, Any]:
    model = _gathered(settings, model)
    names = ["logprobs", "entropy", "log_total"]
    if fixed.teacher:
        fixed = fixed._replace(teacher=_gathered(settings, fixed.teacher))
        names.append("teacher_kl")
    if settings.truncation:
        names.append("cutoff")

    def add_chunk(index: jax.Array, results: jax.Array) -> jax.Array:
        part = _chunk_reader(index, settings.chunk)
        logits = _logits(settings, model, part)
        labels = part(fixed.labels)
        found = {}
        if fixed.teacher:
            probabilities, log_ratios = _against_teacher(settings, logits, fixed.teacher, part)
            found["teacher_kl"] = (probabilities * log_ratios).sum(-1)
        if settings.truncation:
            found["cutoff"] = cutoff(logits, *settings.truncation)
            logits = _truncated(logits, found["cutoff"], labels)
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        exponentials = jnp.exp(shifted)
        total = exponentials.sum(-1)
        label_logits = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
        found["logprobs"] = label_logits - peak - jnp.log(total)
        found["entropy"] = jnp.log(total) - contract("stv,stv->st", exponentials, shifted) / total
        found["log_total"] = peak + jnp.log(total)
        stacked = jnp.stack([found[name] for name in names])
        return jax.lax.dynamic_update_slice_in_dim(results, stacked, index * settings.chunk, axis=2)

    results = _over_chunks(fixed.chunks, add_chunk, jnp.zeros((len(names), *fixed.labels.shape)))
    kept = dict(zip(names, results, strict=True))
    return TargetStatistics(kept["logprobs"], kept["entropy"], kept.get("teacher_kl")), (model, fixed, kept)


def _backward(settings: Settings, saved: Any, cotangents: TargetStatistics) -> tuple[Unembedding, None]:
    model, fixed, kept = saved
    temperature = settings.temperature
    cap = settings.cap

    def add_chunk(index: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        part = _chunk_reader(index, settings.chunk)
        logits = _logits(settings, model, part)
        labels = part(fixed.labels)
        d_logprob = part(cotangents.logprobs)[..., None]
        d_entropy = part(cotangents.entropy)[..., None]
        sampled_from = _truncated(logits, part(kept["cutoff"]), labels) if settings.truncation else logits
        all_logprobs = sampled_from - part(kept["log_total"])[..., None]
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        d_logits = d_logprob * is_label - jnp.exp(all_logprobs) * (
            d_logprob + d_entropy * (all_logprobs + part(kept["entropy"])[..., None])
        )
        if cotangents.teacher_kl is not None:  # d KL / d logit = p (log p - log q - KL)
            probabilities, log_ratios = _against_teacher(settings, logits, fixed.teacher, part)
            d_kl = (
                part(cotangents.teacher_kl)[..., None]
                * probabilities
                * (log_ratios - part(kept["teacher_kl"])[..., None])
            )
            d_logits += jnp.pad(d_kl, ((0, 0), (0, 0), (0, logits.shape[-1] - d_kl.shape[-1])))
        slope = 1 if cap is None else 1 - jnp.square(logits * temperature / cap)
        d_logits = (d_logits * slope / temperature).astype(model.hidden.dtype)
        if settings.arranged:  # As in `project`.
            d_logits = jax.lax.optimization_barrier(d_logits)
        d_chunk = contract("stv,vh->sth", d_logits, model.weight)
        d_hidden = jax.lax.dynamic_update_slice_in_dim(gradients[0], d_chunk, index * settings.chunk, axis=1)
        d_weight = contract("stv,sth->svh", d_logits, part(model.hidden), jnp.float32)
        return d_hidden, gradients[1] + d_weight

    # Each shard sums its own chunks, so that the devices add theirs up once, after the loop.
    own_sums = _placed(settings, jnp.zeros((len(model.hidden), *model.weight.shape)), "parts", "vocab")
    d_hidden, own_sums = _over_chunks(fixed.chunks, add_chunk, (jnp.zeros_like(model.hidden), own_sums))
    dtype = model.weight.dtype
    d_weight = _rounded_before_moving(settings, own_sums.astype(dtype), "parts", "vocab").sum(0, dtype)
    gradients = Unembedding(d_hidden, _rounded_before_moving(settings, d_weight, "vocab", "hidden"))
    if len(d_hidden) > 1:
        # Otherwise the compiler delays the sum, and each device holds its float32 sums through the backward pass.
        gradients = jax.lax.optimization_barrier(gradients)
    return gradients, None


def _gathered(settings: Settings, model: Unembedding) -> Unembedding:
    """Gathers the weight along its hidden axis once, so that each chunk need not."""
    weight = _rounded_before_moving(settings, model.weight, "vocab", "hidden")
    return model._replace(weight=_placed(settings, weight, "vocab"))


def _rounded_before_moving(settings: Settings, array: jax.Array, *axes: str) -> jax.Array:
    """Puts the array behind a barrier. Otherwise the compiler casts after the collective, which carries float32."""
    is_split = settings.mesh is not None and settings.mesh.size > 1
    return jax.lax.optimization_barrier(_placed(settings, array, *axes)) if is_split else array


def _placed(settings: Settings, array: jax.Array, *axes: str) -> jax.Array:
    return array if settings.mesh is None else constrain(array, settings.mesh, *axes)


def _logits(settings: Settings, model: Unembedding, part: _Reader) -> jax.Array:
    return scaled_logits(part(model.hidden), model.weight, settings.temperature, settings.cap, settings.arranged)


def _against_teacher(
    settings: Settings, logits: jax.Array, teacher: Unembedding, part: _Reader
) -> tuple[jax.Array, jax.Array]:
    """p and log(p / q), over the rows that both models have: sizes of one family pad their embeddings differently."""
    teachers = _logits(settings._replace(cap=settings.teacher_cap), teacher, part)
    rows = min(logits.shape[-1], teachers.shape[-1])
    own = jax.nn.log_softmax(logits[..., :rows])
    return jnp.exp(own), own - jax.nn.log_softmax(teachers[..., :rows])


def _truncated(logits: jax.Array, lowest: jax.Array, labels: jax.Array) -> jax.Array:
    is_kept = (logits >= lowest[..., None]) | (labels[..., None] == jnp.arange(logits.shape[-1]))
    return jnp.where(is_kept, logits, _DROPPED)


def _over_chunks(chunks: jax.Array, add_chunk: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    with jax.named_scope(CHUNK_LOOP):
        return jax.lax.fori_loop(0, chunks, add_chunk, start)


def _chunk_reader(index: jax.Array, chunk: int) -> _Reader:
    return lambda array: jax.lax.dynamic_slice_in_dim(array, index * chunk, chunk, axis=1)


_statistics.defvjp(_forward, _backward)

"""Scans over layers of several kinds by their repeating pattern, so that a deep model compiles like a shallow one."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

ByKind = dict[str, Any]  # Trees whose arrays have the layers of that kind as their first axis.
Body = Callable[[str, Any, Any], tuple[Any, Any]]


def scan_layers(
    body: Body, kinds: Sequence[str], carry: Any, stacks: ByKind, *, nests: bool = True
) -> tuple[Any, ByKind]:
    """As `lax.scan`, with `body(kind, carry, layer)` for each of `kinds` in turn.

    Unless it `nests`, a pattern's layers are written out, since XLA cannot offload from a loop within a loop.
    """
    outputs = collections.defaultdict(list)
    done = 0
    while done < len(kinds):
        pattern, repeats = _repetition(kinds[done:])
        counts = collections.Counter(pattern)
        taken = {kind: _rows(stacks[kind], kinds[:done].count(kind), repeats * n) for kind, n in counts.items()}
        if len(pattern) == 1:
            carry, own = jax.lax.scan(functools.partial(body, pattern[0]), carry, taken[pattern[0]])
            found = {pattern[0]: own}
        else:
            periods = {kind: _by_period(taken[kind], n) for kind, n in counts.items()}
            carry, found = jax.lax.scan(functools.partial(_run_period, body, pattern, nests), carry, periods)
            found = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)
        for kind, own in found.items():
            outputs[kind].append(own)
        done += repeats * len(pattern)
    return carry, _concatenated(outputs)


def _by_period(stack: Any, count: int) -> Any:
    """[periods, count, ...]. A kind that occurs once in a period gets no new axis, which XLA would make by copying."""
    if count == 1:
        # JAX 0.10 mixes up a scan's gradients if only some are added in place. After `copy`, which is free, none is.
        return jax.tree.map(jnp.copy, stack)
    return jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:]), stack)


def _run_period(body: Body, pattern: Sequence[str], nests: bool, carry: Any, period: ByKind) -> tuple[Any, ByKind]:
    outputs = collections.defaultdict(list)
    runs = [(kind, 1) for kind in pattern]
    if nests:
        runs = [(kind, len(list(run))) for kind, run in itertools.groupby(pattern)]
    done: collections.Counter[str] = collections.Counter()
    for kind, length in runs:
        if length > 1:
            carry, own = jax.lax.scan(functools.partial(body, kind), carry, _rows(period[kind], done[kind], length))
        else:
            layer = period[kind]
            if pattern.count(kind) > 1:
                layer = jax.tree.map(lambda x: x.squeeze(0), _rows(layer, done[kind], 1))
            carry, own = body(kind, carry, layer)
            own = jax.tree.map(lambda x: x[None], own)
        outputs[kind].append(own)
        done[kind] += length
    return carry, _concatenated(outputs)


def _concatenated(outputs: dict[str, list[Any]]) -> ByKind:
    return {kind: jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts) for kind, parts in outputs.items()}


def _repetition(kinds: Sequence[str]) -> tuple[Sequence[str], int]:
    """The beginning whose repeats cover the most layers, and their number."""
    best = kinds[:1], 1
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and repeats * period > best[1] * len(best[0]):
            best = kinds[:period], repeats
    return best


def _rows(tree: Any, start: int, count: int) -> Any:
    """JAX 0.10 cannot add a static slice's gradient in place."""
    return jax.tree.map(lambda x: x if count == len(x) else jax.lax.dynamic_slice_in_dim(x, start, count), tree)

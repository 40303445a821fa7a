"""Scans over layers of several kinds by their repeating pattern, so that a deep model compiles like a shallow one."""

import collections
import functools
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
    outputs, done = collections.defaultdict(list), 0
    while done < len(kinds):
        pattern, repeats = _repetition(kinds[done:])
        counts = collections.Counter(pattern)
        taken = {kind: _rows(stacks[kind], kinds[:done].count(kind), repeats * n) for kind, n in counts.items()}
        if len(pattern) == 1:
            carry, own = jax.lax.scan(functools.partial(body, pattern[0]), carry, taken[pattern[0]])
            found = {pattern[0]: own}
        else:
            periods = jax.tree.map(lambda x: x.reshape(repeats, -1, *x.shape[1:]), taken)  # noqa: B023
            period = functools.partial(scan_layers if nests else _written_out, body, pattern)
            carry, found = jax.lax.scan(period, carry, periods)
            found = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)
        for kind, own in found.items():
            outputs[kind].append(own)
        done += repeats * len(pattern)
    return carry, {kind: jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts) for kind, parts in outputs.items()}


def _written_out(body: Body, kinds: Sequence[str], carry: Any, stacks: ByKind) -> tuple[Any, ByKind]:
    outputs: ByKind = collections.defaultdict(list)
    for kind in kinds:
        layer = jax.tree.map(lambda x: x.squeeze(0), _rows(stacks[kind], len(outputs[kind]), 1))
        carry, own = body(kind, carry, layer)
        outputs[kind].append(own)
    return carry, {kind: jax.tree.map(lambda *xs: jnp.stack(xs), *parts) for kind, parts in outputs.items()}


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

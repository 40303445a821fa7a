"""The scan over layers of several kinds, against a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrlhf.models.scanning import scan_layers


def layer_of(kind, x, weight):
    y = jnp.tanh(x @ weight) if kind == "a" else x + jnp.sin(x @ weight)
    return y, y.sum()


def looped(kinds, x, stacks):
    outputs = {kind: [] for kind in stacks}
    for kind in kinds:
        x, own = layer_of(kind, x, stacks[kind][len(outputs[kind])])
        outputs[kind].append(own)
    return x, {kind: jnp.stack(own) for kind, own in outputs.items()}


@pytest.mark.parametrize("nests", [True, False])
@pytest.mark.parametrize("kinds", ["aab" * 2, "baa" * 2, "ab" * 3, "b" + "aaba" * 2 + "b"])
def test_results_and_gradients_that_are_added_in_place(kinds, nests):
    rng = np.random.default_rng(0)
    stacks = {kind: jnp.asarray(rng.normal(size=(kinds.count(kind), 3, 3)), jnp.float32) for kind in "ab"}

    def loss(x, outputs):
        return x.sum() + sum(own @ jnp.arange(1.0, len(own) + 1) for own in outputs.values())

    @jax.jit
    def scanned(stacks):
        value, pull_back = jax.vjp(lambda s: loss(*scan_layers(layer_of, kinds, jnp.ones(3), s, nests=nests)), stacks)
        sums = {kind: jax.new_ref(jnp.zeros_like(stack)) for kind, stack in stacks.items()}
        pull_back.with_refs(sums)(jnp.ones(()))
        return value, {kind: jax.ref.freeze(ref) for kind, ref in sums.items()}

    expected = jax.jit(jax.value_and_grad(lambda s: loss(*looped(kinds, jnp.ones(3), s))))(stacks)
    for found, wanted in zip(jax.tree.leaves(scanned(stacks)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)

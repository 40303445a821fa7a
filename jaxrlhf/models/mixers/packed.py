"""The attention backend for the packed batch format."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.kernels.attention.choice import attention, block_sizes
from jaxrlhf.kernels.proofs import PLAIN
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute, pattern_of
from jaxrlhf.models.feedforward.router import CHOICE
from jaxrlhf.models.layers import take_tokens
from jaxrlhf.models.mixers.backend import Heads, Index
from jaxrlhf.models.mixers.delta_rule import DeltaInputs
from jaxrlhf.models.mixers.delta_tree import delta_over_tree
from jaxrlhf.models.mixers.exchange import BY_HEAD, Exchange
from jaxrlhf.models.mixers.relative import relative_attention
from jaxrlhf.models.mixers.selection import skipped_groups
from jaxrlhf.runtime.mesh import sharding


@dataclass
class PackedBackend:
    """An `AttentionBackend`. It keeps its keys and values, which later layers may reuse."""

    has_cache: ClassVar[bool] = False
    batch: Microbatch
    architecture: Architecture  # The layer's own.
    compute: Compute
    sliding: bool | jax.Array
    earlier_keys: tuple[jax.Array, jax.Array] | None  # And values, for a layer that has none of its own.
    own_keys: tuple[jax.Array, jax.Array] | None = None
    skipped: jax.Array | None = None  # For each token: see `Pattern.mask`.

    def select(self, index: Index) -> None:
        """Each device selects for its own tokens, among the keys of all."""
        spec = self.architecture.selection_among(self.batch.size)
        if not spec:
            return
        mesh = self.compute.mesh
        tree = (self.batch.positions, self.batch.subtree_ends)
        block, _ = block_sizes(PLAIN, self.batch.size, self.compute.platform)
        own, whole = (sharding(mesh, tree[0].shape, axes).spec for axes in (("batch", "tokens"), ("batch",)))

        def on_device(query: jax.Array, *of_all_tokens: jax.Array) -> jax.Array:
            first = jax.lax.axis_index("sequence") * query.shape[1] % self.batch.size
            return jnp.stack(
                [skipped_groups(spec, block, first, *each) for each in zip(query, *of_all_tokens, strict=True)]
            )

        on_all = jax.shard_map(
            on_device, mesh=mesh, in_specs=(own, whole, whole, whole), out_specs=own, check_vma=False
        )
        with jax.named_scope("selection"):
            self.skipped = checkpoint_name(on_all(*index, *tree), CHOICE)

    def attend(self, heads: Heads) -> jax.Array:
        a = self.architecture
        batch = self.batch
        compute = self.compute
        if heads.key is not None and heads.value is not None:
            self.own_keys = heads.key, heads.value
        keys_and_values = self.own_keys or self.earlier_keys or ()
        arrays = (heads.query, *keys_and_values)
        tree = batch.positions, batch.subtree_ends
        if a.relative_positions and heads.distances:
            distances = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(heads.query), *x.shape)), heads.distances)
            relative = functools.partial(relative_attention, a.relative_positions)
            return self._by_sequence(lambda own, *tree: relative(*own, *tree), a.num_heads, (distances, *arrays), tree)
        sinks = None if heads.sinks is None else jnp.broadcast_to(heads.sinks, (len(heads.query), 1, a.num_heads))

        def within(sliding: bool, by_head: Any) -> jax.Array:
            def of_sequence(own: Any, skipped: jax.Array | None, *tree: jax.Array) -> jax.Array:
                qkv, sinks = own
                options = {"sinks": None if sinks is None else sinks[0], "skipped": skipped}
                return attention(compute.attention, pattern_of(a, sliding), compute.platform, *qkv, *tree, **options)

            # Heads are split only where the key heads are, to keep groups whole.
            return self._by_sequence(of_sequence, a.num_kv_heads, by_head, (self.skipped, *tree))

        with jax.named_scope("attention"):
            return by_window(self.sliding, within, (arrays, sinks))

    def recent(self, x: jax.Array, count: int) -> list[jax.Array]:
        exchange = Exchange(self.compute.mesh, x.shape[-1])  # Each channel is a head.
        found = [x]
        places = self.batch.parents
        whole = exchange.to_heads(x)
        for _ in range(count - 1):
            earlier = jnp.where(places[..., None] < 0, 0, exchange.to_tokens(take_tokens(whole, places)))
            found.insert(0, earlier)
            places = jnp.where(places < 0, -1, take_tokens(self.batch.parents, places))
        return found

    def recur(self, inputs: DeltaInputs) -> jax.Array:
        tree = self.batch.parents, self.batch.used
        with jax.named_scope("delta_rule"):
            return self._by_sequence(delta_over_tree, inputs.beta.shape[-1], inputs, tree)

    def _by_sequence(self, fn: Callable[..., Any], heads: int, by_head: Any, tree: tuple[Any, ...]) -> Any:
        """Each device loops over its own packed sequences, with all their tokens and some of the heads.

        `heads` counts the key heads. `by_head` and the results are [shards, tokens, heads, ...], and `fn` must not mix
        heads of different queries. `tree` has the arrays that say which tokens precede which.
        """
        mesh = self.compute.mesh
        exchange = Exchange(mesh, heads, max(x.shape[2] for x in jax.tree.leaves(by_head)) // heads)
        shape = (len(tree[-1]), 1, exchange.spread_heads)
        split = sharding(mesh, shape, BY_HEAD).spec
        by_shard = sharding(mesh, shape, ("batch",)).spec

        def on_device(by_head: Any, tree: Any) -> Any:
            results = []
            for index in range(len(tree[-1])):
                arguments = jax.tree.map(operator.itemgetter(index), (by_head, *tree))
                results.append(fn(*arguments))
            return jax.tree.map(lambda *arrays: jnp.stack(arrays), *results)

        on_all = jax.shard_map(on_device, mesh=mesh, in_specs=(split, by_shard), out_specs=split, check_vma=False)
        return jax.tree.map(exchange.to_tokens, on_all(jax.tree.map(exchange.to_heads, by_head), tree))


def by_window(sliding: bool | jax.Array, fn: Callable[..., Any], *operands: Any) -> Any:
    """Calls `fn` with a plain flag. Layers with and without a window can be one stack."""
    if isinstance(sliding, bool):
        return fn(sliding, *operands)
    return jax.lax.cond(sliding, functools.partial(fn, True), functools.partial(fn, False), *operands)

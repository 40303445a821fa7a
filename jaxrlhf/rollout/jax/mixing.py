"""Mixing through the sampler's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.mixers.delta_rule import DeltaInputs, delta_step
from jaxrlhf.models.mixers.mixing import Heads
from jaxrlhf.models.mixers.patterns import Pattern
from jaxrlhf.rollout.jax import recurrence
from jaxrlhf.rollout.jax.cache import Cache, CacheShape, PageLists
from jaxrlhf.rollout.jax.ordered_attention import OrderedAttention
from jaxrlhf.rollout.jax.paged_attention import PagedAttention, Readers
from jaxrlhf.runtime.mesh import Axes, batch_shards, sharding

POOL_AXES: Axes = ("batch", None, None, "heads")
HEAD_AXES: Axes = ("batch", None, "heads")
_BY_SHARD: Axes = ("batch",)


@dataclass
class CachedMixing:
    """A `Mixing`. It replaces its layer's arrays in `cache`."""

    architecture: Architecture
    layer: int
    compute: Compute
    shape: CacheShape
    cache: Cache
    tables: list[Any]  # For each pool.
    readers: Readers
    chunk_rows: jax.Array | None  # Where the tokens are chunks to append. Otherwise each slot has a token and a state.

    def attend(self, heads: Heads) -> jax.Array:
        a, pools = self.architecture, self.cache.pools
        source = a.key_source(self.layer)
        [(kind, pool)] = [(kind, pool) for kind, pool in enumerate(self.shape.pools(a)) if source in pool.layers]
        kernel = OrderedAttention if isinstance(self.tables[kind], PageLists) else PagedAttention
        pattern = Pattern(window=pool.window, softcap=a.attention_softcap)
        attention = kernel(self.shape, pattern, pool.layers.index(source), self.compute.platform)
        if heads.sinks is not None:
            heads = heads._replace(sinks=jax.numpy.broadcast_to(heads.sinks, heads.query.shape[:-1]))
        inputs, outputs = (POOL_AXES, _BY_SHARD, _BY_SHARD, HEAD_AXES), (POOL_AXES, HEAD_AXES)
        on_each = on_each_device(attention, self.compute.mesh, pool.heads[0], inputs, outputs)
        pools[kind], found = on_each(pools[kind], self.tables[kind], self.readers, heads)
        return found

    def recent(self, x: jax.Array, count: int) -> list[jax.Array]:
        own, active = self.cache.states[self.layer], self.readers.active
        if self.chunk_rows is None:
            history, found = recurrence.step_history(own.history, x, active)
        else:
            extend = on_each_device(recurrence.extend_history, self.compute.mesh, 1, (_BY_SHARD,) * 4, (_BY_SHARD,) * 2)
            history, found = extend(own.history, self.chunk_rows, active, x)
        self.cache.states[self.layer] = own._replace(history=history)
        return found

    def recur(self, inputs: DeltaInputs) -> jax.Array:
        own, active = self.cache.states[self.layer], self.readers.active
        if self.chunk_rows is None:
            state, found = delta_step(own.state, inputs.only(active))
        else:
            axes = (HEAD_AXES, _BY_SHARD, _BY_SHARD, HEAD_AXES), (HEAD_AXES, HEAD_AXES)
            extend = on_each_device(recurrence.extend_state, self.compute.mesh, inputs.beta.shape[-1], *axes)
            state, found = extend(own.state, self.chunk_rows, active, inputs)
        self.cache.states[self.layer] = own._replace(state=state)
        return found


def on_each_device(
    fn: Callable[..., Any], mesh: Mesh, heads: int, inputs: tuple[Axes, ...], outputs: tuple[Axes, ...] = ()
) -> Callable[..., Any]:
    """Runs `fn` on one shard's arrays, less their first axis. Without `outputs`, it gives a pool."""
    sizes = {"batch": batch_shards(mesh), "heads": heads, None: 1}

    def specs(all_axes: tuple[Axes, ...]) -> tuple[Any, ...]:
        return tuple(sharding(mesh, [sizes[axis] for axis in axes], axes).spec for axes in all_axes)

    def on_device(*arguments: Any) -> Any:
        return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], arguments)))

    out_specs = specs(outputs) or specs((POOL_AXES,))[0]
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs(inputs), out_specs=out_specs, check_vma=False)

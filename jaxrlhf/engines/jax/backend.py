"""The attention backend for the sampler's cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrlhf.engines.jax import recurrence, selecting
from jaxrlhf.engines.jax.cache import Cache, CacheShape, Rows, Tokens, reads_of
from jaxrlhf.kernels.paged.choice import paged_attention, stored_sizes
from jaxrlhf.kernels.paged.reads import Partials, Reads, merged
from jaxrlhf.kernels.products import padded
from jaxrlhf.kernels.softmax import HIDDEN
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.mixers.backend import Heads, Index
from jaxrlhf.models.mixers.delta_rule import DeltaInputs, delta_step
from jaxrlhf.models.mixers.exchange import BY_HEAD, Exchange
from jaxrlhf.runtime.mesh import Axes, batch_shards, sharding

OWN_PAGES, SHARED_PAGES = "own_pages", "shared_pages"  # Their names in profiles and in compiled programs.
_BY_SHARD: Axes = ("batch",)


@dataclass
class CachedBackend:
    """An `AttentionBackend`. It replaces its layer's arrays in `cache`."""

    has_cache: ClassVar[bool] = True
    architecture: Architecture
    layer: int
    compute: Compute
    kernel: str
    shape: CacheShape
    cache: Cache
    rows: Rows
    tokens: Tokens
    selected: jax.Array | None = None  # The numbers of each token's groups of keys.

    def select(self, index: Index) -> None:
        if spec := self.architecture.layers[self.layer].selection_among(self.shape.longest):
            pools, axes = self.cache.group_keys, ((_BY_SHARD,) * 4, (_BY_SHARD,) * 2)
            select = _on_each_device(functools.partial(selecting.select, spec, self.shape), self.compute.mesh, 1, *axes)
            with jax.named_scope("selection"):
                pools[self.layer], self.selected = select(pools[self.layer], index, self.rows, self.tokens)

    def attend(self, heads: Heads) -> jax.Array:
        source, pages = self.architecture.key_source(self.layer), self.cache.pages
        if heads.sinks is not None:
            heads = heads._replace(sinks=jnp.broadcast_to(heads.sinks, heads.query.shape[:-1]))
        exchange = exchange_of(self.architecture, source, self.shape, self.compute.mesh)
        axes = (BY_HEAD, BY_HEAD, _BY_SHARD, _BY_SHARD, _BY_SHARD), (BY_HEAD, BY_HEAD)
        attend = _on_each_device(self._attend_on_device, self.compute.mesh, pages[source].shape[2], *axes)
        heads = jax.tree.map(exchange.to_heads, heads)
        pages[source], output = attend(pages[source], heads, self.selected, self.rows, self.tokens)
        return exchange.to_tokens(output)

    def recent(self, x: jax.Array, count: int) -> list[jax.Array]:
        own = self.cache.states[self.layer]
        if self._is_decoding:
            history, found = recurrence.step_history(own.history, x, self.tokens.active[..., 0])
        else:
            axes = (_BY_SHARD,) * 4, (_BY_SHARD,) * 2
            extend = _on_each_device(recurrence.extend_history, self.compute.mesh, 1, *axes)
            history, found = extend(own.history, self.rows, self.tokens.active, x)
        self.cache.states[self.layer] = own._replace(history=history)
        return found

    def recur(self, inputs: DeltaInputs) -> jax.Array:
        own, exchange = self.cache.states[self.layer], Exchange(self.compute.mesh, inputs.beta.shape[-1])
        inputs = jax.tree.map(exchange.to_heads, inputs)
        if self._is_decoding:
            state, found = delta_step(own.state, inputs.only(self.tokens.active[..., 0]))
        else:
            axes = (BY_HEAD, _BY_SHARD, _BY_SHARD, BY_HEAD), (BY_HEAD, BY_HEAD)
            extend = _on_each_device(recurrence.extend_state, self.compute.mesh, inputs.beta.shape[-1], *axes)
            state, found = extend(own.state, self.rows, self.tokens.active, inputs)
        self.cache.states[self.layer] = own._replace(state=state)
        return exchange.to_tokens(found)

    @property
    def _is_decoding(self) -> bool:
        """Then `cache.states` has a state for each slot."""
        return self.tokens.ids.shape[-1] == 1

    def _attend_on_device(
        self, pool: jax.Array, heads: Heads, selected: jax.Array | None, rows: Rows, tokens: Tokens
    ) -> tuple[jax.Array, ...]:
        """A token attends to its own pages and, together with its group, to the shared ones."""
        a, head_dim = self.architecture, heads.query.shape[-1]
        stored_dim, _ = stored_sizes(self.kernel, head_dim, is_latent=bool(a.latent))
        pools = enumerate(self.shape.pools(a))
        [(number, window)] = [(n, shape.window) for n, shape in pools if a.key_source(self.layer) in shape.layers]
        own, shared = reads_of(self.shape, number, window, rows, tokens)
        heads = jax.lax.optimization_barrier(heads)  # Or each reader would redo a part.
        if new := [padded(x, -1, stored_dim) for x in (heads.key, heads.value) if x is not None]:
            pool = _written(pool, own, jnp.concatenate(new, axis=-1))

        queries = padded(heads.query, -1, stored_dim).reshape(*tokens.ids.shape, -1, stored_dim)
        if selected is not None and (spec := a.layers[self.layer].selection):
            outputs = selecting.attend_selected(spec.group, self.shape, pool, queries, selected, rows, tokens)
            return pool, outputs[..., :head_dim].reshape(heads.query.shape)
        with jax.named_scope(OWN_PAGES):
            partials = [self._read(pool, queries, own)]
        if self.shape.readers > 1:
            with jax.named_scope(SHARED_PAGES):
                together = self._read(pool, jax.lax.collapse(queries[rows.groups], 1, 3), shared)
            outputs, log_totals = (
                x.reshape(len(x), -1, queries.shape[1], *x.shape[3:])[:, rows.members] for x in together
            )
            partials.append(Partials(outputs, jnp.where(rows.members[:, None, None] < 0, HIDDEN, log_totals)))
        sinks = None if heads.sinks is None else heads.sinks.reshape(queries.shape[:-1])
        return pool, merged(partials, sinks)[..., :head_dim].reshape(heads.query.shape)

    def _read(self, pool: jax.Array, queries: jax.Array, reads: Reads) -> Partials:
        """`queries` is [tasks, tokens, heads, head_dim]. The heads that share a key head become rows of its task."""
        (tasks, tokens, heads, head_dim), kv_heads = queries.shape, pool.shape[1]
        by_key_head = queries.reshape(tasks, tokens, kv_heads, -1).swapaxes(1, 2).reshape(tasks, kv_heads, -1, head_dim)
        by_row = Reads(reads.pages, *(x.repeat(heads // kv_heads, axis=1) for x in reads[1:]))
        cap, platform = self.architecture.attention_softcap, self.compute.platform

        def by_token(x: jax.Array) -> jax.Array:
            swapped = x.reshape(len(x), tasks, kv_heads, tokens, -1).swapaxes(2, 3)
            return swapped.reshape(len(x), tasks, tokens, heads, *x.shape[4:])

        return Partials(*map(by_token, paged_attention(self.kernel, by_key_head, pool, by_row, cap, platform)))


def exchange_of(a: Architecture, layer: int, shape: CacheShape, mesh: Mesh) -> Exchange:
    """For a layer that has pages. Its pool holds the key heads as they are spread over the devices."""
    [(key_heads, _)] = [pool.heads for pool in shape.pools(a) if layer in pool.layers]
    return Exchange(mesh, key_heads, a.layers[layer].num_heads // key_heads)


def _written(pool: jax.Array, own: Reads, new: jax.Array) -> jax.Array:
    """Each token is the last of its span. `new` is [tokens, kv_heads, width]."""
    pages, kv_heads, page, width = pool.shape
    numbers, offsets = jnp.divmod(own.ends - 1, page)
    chosen = jnp.where(own.ends > 0, jnp.take_along_axis(own.pages, numbers, axis=1, mode="clip"), pages)
    # As one list of vectors, no compiler has a reason to transpose the pool.
    places = (chosen.reshape(-1, 1) * kv_heads + jnp.arange(kv_heads)) * page + offsets.reshape(-1, 1)
    return pool.reshape(-1, width).at[places].set(new, mode="drop").reshape(pool.shape)


def _on_each_device(
    fn: Callable[..., Any], mesh: Mesh, heads: int, inputs: tuple[Axes, ...], outputs: tuple[Axes, ...]
) -> Callable[..., Any]:
    """Runs `fn` on one shard's arrays, less their first axis."""
    sizes = {"batch": batch_shards(mesh), "own_heads": heads, None: 1}

    def specs(all_axes: tuple[Axes, ...]) -> tuple[Any, ...]:
        return tuple(sharding(mesh, [sizes[axis] for axis in axes], axes).spec for axes in all_axes)

    def on_device(*arguments: Any) -> Any:
        return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], arguments)))

    return jax.shard_map(on_device, mesh=mesh, in_specs=specs(inputs), out_specs=specs(outputs), check_vma=False)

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

# The names of the two parts of attention, in profiles and in compiled programs.
OWN_PAGES = "own_pages"
SHARED_PAGES = "shared_pages"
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
    selected: jax.Array | None = None  # The groups of keys that `select` chose for each token.

    def select(self, index: Index) -> None:
        spec = self.architecture.layers[self.layer].selection_among(self.shape.longest)
        if not spec:
            return
        select = _on_each_device(
            functools.partial(selecting.select, spec, self.shape),
            self.compute.mesh,
            heads=1,
            inputs=(_BY_SHARD,) * 4,
            outputs=(_BY_SHARD,) * 2,
        )
        group_keys = self.cache.group_keys
        with jax.named_scope("selection"):
            group_keys[self.layer], self.selected = select(group_keys[self.layer], index, self.rows, self.tokens)

    def attend(self, heads: Heads) -> jax.Array:
        """Writes the tokens' keys and values to their pages, and gives their attention over their sequences."""
        source = self.architecture.key_source(self.layer)  # An earlier layer, if this one reuses its keys.
        pages = self.cache.pages
        if heads.sinks is not None:
            heads = heads._replace(sinks=jnp.broadcast_to(heads.sinks, heads.query.shape[:-1]))
        exchange = exchange_of(self.architecture, source, self.shape, self.compute.mesh)
        attend = _on_each_device(
            self._attend_on_device,
            self.compute.mesh,
            heads=pages[source].shape[2],
            inputs=(BY_HEAD, BY_HEAD, _BY_SHARD, _BY_SHARD, _BY_SHARD),
            outputs=(BY_HEAD, BY_HEAD),
        )
        heads = jax.tree.map(exchange.to_heads, heads)
        pages[source], output = attend(pages[source], heads, self.selected, self.rows, self.tokens)
        return exchange.to_tokens(output)

    def recent(self, x: jax.Array, count: int) -> list[jax.Array]:
        cached = self.cache.states[self.layer]
        if self._is_decoding:
            history, recent = recurrence.step_history(cached.history, x, self.tokens.active[..., 0])
        else:
            extend = _on_each_device(
                recurrence.extend_history, self.compute.mesh, heads=1, inputs=(_BY_SHARD,) * 4, outputs=(_BY_SHARD,) * 2
            )
            history, recent = extend(cached.history, self.rows, self.tokens.active, x)
        self.cache.states[self.layer] = cached._replace(history=history)
        return recent

    def recur(self, inputs: DeltaInputs) -> jax.Array:
        cached = self.cache.states[self.layer]
        exchange = Exchange(self.compute.mesh, inputs.beta.shape[-1])
        inputs = jax.tree.map(exchange.to_heads, inputs)
        if self._is_decoding:
            state, output = delta_step(cached.state, inputs.only(self.tokens.active[..., 0]))
        else:
            extend = _on_each_device(
                recurrence.extend_state,
                self.compute.mesh,
                heads=inputs.beta.shape[-1],
                inputs=(BY_HEAD, _BY_SHARD, _BY_SHARD, BY_HEAD),
                outputs=(BY_HEAD, BY_HEAD),
            )
            state, output = extend(cached.state, self.rows, self.tokens.active, inputs)
        self.cache.states[self.layer] = cached._replace(state=state)
        return exchange.to_tokens(output)

    @property
    def _is_decoding(self) -> bool:
        """Whether each row is a slot with one token. If so, `cache.states` has a state for each slot."""
        return self.tokens.ids.shape[-1] == 1

    def _attend_on_device(
        self, pool: jax.Array, heads: Heads, selected: jax.Array | None, rows: Rows, tokens: Tokens
    ) -> tuple[jax.Array, ...]:
        """A token attends to its own pages and, together with its group, to the shared ones. The two are merged."""
        a = self.architecture
        head_dim = heads.query.shape[-1]
        stored_dim, _ = stored_sizes(self.kernel, head_dim, is_latent=bool(a.latent))
        pools = self.shape.pools(a)
        [number] = [number for number, each in enumerate(pools) if a.key_source(self.layer) in each.layers]
        own, shared = reads_of(self.shape, number, pools[number].window, rows, tokens)
        heads = jax.lax.optimization_barrier(heads)  # Otherwise each use of them would compute a part again.
        new = [padded(x, -1, stored_dim) for x in (heads.key, heads.value) if x is not None]
        if new:  # A layer that reuses another's keys has nothing to write.
            pool = _written(pool, own, jnp.concatenate(new, axis=-1))

        queries = padded(heads.query, -1, stored_dim).reshape(*tokens.ids.shape, -1, stored_dim)
        spec = a.layers[self.layer].selection
        if selected is not None and spec:
            outputs = selecting.attend_selected(spec.group, self.shape, pool, queries, selected, rows, tokens)
            return pool, outputs[..., :head_dim].reshape(heads.query.shape)
        with jax.named_scope(OWN_PAGES):
            partials = [self._read(pool, queries, own)]
        if self.shape.readers > 1:
            partials.append(self._read_shared(pool, queries, shared, rows))
        sinks = None if heads.sinks is None else heads.sinks.reshape(queries.shape[:-1])
        return pool, merged(partials, sinks)[..., :head_dim].reshape(heads.query.shape)

    def _read_shared(self, pool: jax.Array, queries: jax.Array, shared: Reads, rows: Rows) -> Partials:
        """Each row's attention over its shared pages. A group's queries form one task, which reads those pages once."""
        with jax.named_scope(SHARED_PAGES):
            group_queries = jax.lax.collapse(queries[rows.groups], 1, 3)  # [groups, readers x tokens, heads, head_dim]
            by_group = self._read(pool, group_queries, shared)

        def by_row(x: jax.Array) -> jax.Array:
            by_member = x.reshape(len(x), -1, queries.shape[1], *x.shape[3:])
            return by_member[:, rows.members]

        outputs = by_row(by_group.outputs)
        log_totals = by_row(by_group.log_totals)
        has_no_group = rows.members[:, None, None] < 0
        return Partials(outputs, jnp.where(has_no_group, HIDDEN, log_totals))

    def _read(self, pool: jax.Array, queries: jax.Array, reads: Reads) -> Partials:
        """`queries` is [tasks, tokens, heads, head_dim]. The heads that share a key head become rows of its task."""
        tasks, tokens, heads, head_dim = queries.shape
        kv_heads = pool.shape[1]
        by_key_head = queries.reshape(tasks, tokens, kv_heads, -1).swapaxes(1, 2).reshape(tasks, kv_heads, -1, head_dim)
        repeats = heads // kv_heads
        by_query = Reads(reads.pages, reads.starts.repeat(repeats, axis=1), reads.ends.repeat(repeats, axis=1))
        softcap = self.architecture.attention_softcap
        outputs, log_totals = paged_attention(self.kernel, by_key_head, pool, by_query, softcap, self.compute.platform)

        def by_token(x: jax.Array) -> jax.Array:
            swapped = x.reshape(len(x), tasks, kv_heads, tokens, -1).swapaxes(2, 3)
            return swapped.reshape(len(x), tasks, tokens, heads, *x.shape[4:])

        return Partials(by_token(outputs), by_token(log_totals))


def exchange_of(a: Architecture, layer: int, shape: CacheShape, mesh: Mesh) -> Exchange:
    """How the heads of a layer with pages are spread over the devices. Its pool holds the key heads in that form."""
    [(key_heads, _)] = [pool.heads for pool in shape.pools(a) if layer in pool.layers]
    return Exchange(mesh, key_heads, a.layers[layer].num_heads // key_heads)


def _written(pool: jax.Array, own: Reads, new: jax.Array) -> jax.Array:
    """The pool with `new`, which is [tokens, kv_heads, width]. A token is the last key that it reads."""
    page_count, kv_heads, page, width = pool.shape
    columns, offsets = jnp.divmod(own.ends - 1, page)
    is_active = own.ends > 0
    # An inactive token gets a page past the pool's end, so its write is dropped.
    pages = jnp.where(is_active, jnp.take_along_axis(own.pages, columns, axis=1, mode="clip"), page_count)
    # The pool is written as one list of vectors, so that no compiler has a reason to transpose it.
    places = (pages.reshape(-1, 1) * kv_heads + jnp.arange(kv_heads)) * page + offsets.reshape(-1, 1)
    return pool.reshape(-1, width).at[places].set(new, mode="drop").reshape(pool.shape)


def _on_each_device(
    fn: Callable[..., Any], mesh: Mesh, heads: int, inputs: tuple[Axes, ...], outputs: tuple[Axes, ...]
) -> Callable[..., Any]:
    """Wraps `fn` to run on each device's part of the arrays, without their first axis, which is that of the shards."""
    sizes = {"batch": batch_shards(mesh), "own_heads": heads, None: 1}

    def specs(all_axes: tuple[Axes, ...]) -> tuple[Any, ...]:
        return tuple(sharding(mesh, [sizes[axis] for axis in axes], axes).spec for axes in all_axes)

    def on_device(*arguments: Any) -> Any:
        results = fn(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    return jax.shard_map(on_device, mesh=mesh, in_specs=specs(inputs), out_specs=specs(outputs), check_vma=False)

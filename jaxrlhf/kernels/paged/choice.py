"""The paged kernels by name, what each needs, and their trial."""

import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.costs import PER_PAGE, costing
from jaxrlhf.kernels.paged.reads import Partials, Reads, merged
from jaxrlhf.kernels.proofs import LARGEST_HOPPER_HEAD, PLAIN, Candidate, Trial, choose, hopper_needs, kernel_module
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform

KERNEL_PAGE = 64  # The tokens in a page, for both kernels.
_HEAD_MULTIPLE = 64
_TPU_WIDTH_MULTIPLE = 128


class PagedUse(NamedTuple):
    """What a kind of layer asks of the kernel."""

    group: int  # Query heads for each key head.
    head_dim: int
    cap: float | None
    is_latent: bool = False  # Its keys are its values too.


# All layers then share one traced and lowered kernel. Otherwise each would add most of a second to every start.
@functools.partial(jax.jit, static_argnames=("kernel", "cap", "platform"))
def paged_attention(
    kernel: str, queries: jax.Array, pool: jax.Array, reads: Reads, cap: float | None, platform: Platform
) -> Partials:
    """`queries` is [tasks, kv_heads, rows, head_dim], already scaled."""
    if kernel == "hopper" and queries.shape[-1] > LARGEST_HOPPER_HEAD:
        kernel = PLAIN
    page_bytes = pool.size // len(pool) * pool.dtype.itemsize
    with costing(PER_PAGE, 4 * queries.size * pool.shape[2], len(queries) * page_bytes):
        return kernel_module("paged", kernel).attend(queries, pool, reads, cap, platform)


def stored_sizes(kernel: str, head_dim: int, *, is_latent: bool) -> tuple[int, int]:
    """The size of a stored key, and of a pool's last axis. Heads are padded with zeros to what a kernel needs."""
    if kernel != PLAIN:
        multiple = _TPU_WIDTH_MULTIPLE if is_latent and kernel == "tpu" else _HEAD_MULTIPLE
        head_dim = round_up(head_dim, multiple)
    width = head_dim if is_latent else 2 * head_dim
    return head_dim, width


def choose_paged(wanted: str, uses: Collection[PagedUse], dtype: Any, context: Context) -> str:
    platform = context.platform
    has_small_heads = any(use.head_dim <= LARGEST_HOPPER_HEAD for use in uses)
    hopper = {f"a layer whose cache has heads of at most {LARGEST_HOPPER_HEAD} features": has_small_heads}
    candidates = [
        Candidate("hopper", hopper | hopper_needs(dtype, platform)),
        Candidate("tpu", {"a TPU": platform.can_run("tpu")}),
    ]
    return choose("JaxSampler.attention", wanted, candidates if uses else [], uses, _difference, dtype, context)


@functools.cache
def _difference(kernel: str, use: PagedUse, dtype: Any, platform: Platform, device: Any) -> float:
    head_dim, _ = stored_sizes(kernel, use.head_dim, is_latent=use.is_latent)
    return paged_trial(use._replace(head_dim=head_dim), dtype, platform).difference(kernel, device)


def paged_trial(use: PagedUse, dtype: Any, platform: Platform, tasks: int = 10, pages: int = 17) -> Trial:
    """Tasks of one token, as in decoding, and a few of many, which are split. Some have windows, and one is empty."""
    random = np.random.default_rng(0)
    kv_heads = 1 if platform.interprets_pallas or use.is_latent else 2
    _, width = stored_sizes(PLAIN, use.head_dim, is_latent=use.is_latent)
    pool = random.standard_normal((tasks * pages, kv_heads, KERNEL_PAGE, width), np.float32)

    def work(tasks: int, tokens: int, pages: int) -> tuple[np.ndarray, Reads]:
        queries = random.normal(size=(tasks, kv_heads, tokens * use.group, use.head_dim)) * 2 / use.head_dim**0.5
        ends = random.integers(1, pages * KERNEL_PAGE, (tasks, tokens))
        starts = np.where(np.arange(tasks)[:, None] % 3 == 2, np.maximum(ends - 100, 0), 0)
        ends[1] = 0
        table = random.permutation(len(pool))[: tasks * pages].reshape(tasks, pages)
        return queries.astype(dtype), Reads(table, *(x.repeat(use.group, axis=1) for x in (starts, ends)))

    def run(kernel: str, pool: jax.Array, *works: tuple[jax.Array, Reads]) -> list[jax.Array]:
        found = [paged_attention(kernel, queries, pool, reads, use.cap, platform) for queries, reads in works]
        return [merged([partials], sinks=jnp.ones(())) for partials in found]  # With a sink, the totals count too.

    decoding = work(tasks, 1, 3 if platform.interprets_pallas else pages)
    prefill = work(3, math.ceil(72 / use.group), pages)
    return Trial(run, (pool.astype(dtype), decoding, prefill))

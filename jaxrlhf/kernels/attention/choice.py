"""The attention kernels by name, what each needs, and their trial."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.packing import pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, round_up
from jaxrlhf.kernels.attention.masked import TILE
from jaxrlhf.kernels.attention.patterns import Pattern, Places
from jaxrlhf.kernels.proofs import LARGEST_HOPPER_HEAD, Candidate, Trial, choose, hopper_needs, kernel_module
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform


class AttentionUse(NamedTuple):
    """What a kind of layer asks of the kernel."""

    pattern: Pattern
    group: int  # Query heads for each key head.
    head_dim: int
    has_sinks: bool = False


def attention(
    kernel: str,
    pattern: Pattern,
    platform: Platform,
    *arrays: jax.Array,
    sinks: jax.Array | None = None,
    skipped: jax.Array | None = None,
) -> jax.Array:
    """Takes queries (already scaled), keys and values as [tokens, heads, head_dim], and then the packed sequence's
    positions and subtree ends. `sinks` is [heads], and `skipped` is as in `Pattern.mask`.
    """
    return kernel_module("attention", kernel).attend(pattern, platform, *arrays, sinks=sinks, skipped=skipped)


def block_sizes(kernel: str, tokens: int, platform: Platform) -> tuple[int, int]:
    """The size of a block of queries, and of a block of keys. The kernel visits or skips whole blocks."""
    return kernel_module("attention", kernel).block_sizes(tokens, platform)


def keys_visited(kernel: str, pattern: Pattern, platform: Platform, *layout: np.ndarray) -> float:
    """How many keys the kernel multiplies a query with, masked or not, on average over a packed sequence's slots."""
    query_block, key_block = block_sizes(kernel, len(layout[0]), platform)
    live = pattern.live(Places.in_blocks(query_block, *layout), Places.in_blocks(key_block, *layout))
    counts = key_block * live.sum(1)
    if kernel == "cudnn":
        counts = [round_up(count, TILE) for count in counts]
    return float(np.mean(counts))


def choose_attention(wanted: str, uses: Collection[AttentionUse], dtype: Any, context: Context) -> str:
    """The name of the kernel to use. A model with relative positions has no `uses`, as no kernel takes those."""
    platform = context.platform
    heads = [use.head_dim for use in uses]
    common = {"a model without relative positions": bool(uses)}
    hopper = hopper_needs(dtype, platform)
    hopper[f"a head size of at most {LARGEST_HOPPER_HEAD}"] = all(head <= LARGEST_HOPPER_HEAD for head in heads)
    hopper["a model without an indexer"] = not any(use.pattern.key_group for use in uses)
    largest = platform.largest_cudnn_head
    heads_fit_cudnn = all(head <= largest and head % 8 == 0 for head in heads)
    cudnn = {
        "an NVIDIA GPU of compute capability 8.0 or later": "cudnn" in platform.kernels,
        "dtype='bfloat16'": dtype == jnp.bfloat16,
        "a model without sinks or a cap on attention scores": not any(x.has_sinks or x.pattern.softcap for x in uses),
        f"a head size that is a multiple of 8, and at most {largest} on this GPU": heads_fit_cudnn,
    }
    splash = {"a TPU": platform.can_run("splash")}
    candidates = [
        Candidate("hopper", hopper | common),
        Candidate("cudnn", cudnn | common),
        Candidate("splash", splash | common),
    ]
    return choose("attention", wanted, candidates, uses, _difference, dtype, context)


@functools.cache
def _difference(kernel: str, use: AttentionUse, dtype: Any, platform: Platform, device: Any) -> float:
    # A masked kernel must meet a second chunk of queries. The interpreter is too slow to give all kernels that many.
    tokens = 300 if platform.interprets_pallas and kernel == "hopper" else 1200
    return attention_trial(use, dtype, platform, tokens).difference(kernel, device)


def attention_trial(use: AttentionUse, dtype: Any, platform: Platform, tokens: int) -> Trial:
    """A trial of the output and all gradients, on four sequences of which two share a prompt."""
    random = np.random.default_rng(0)
    kv_heads = 1 if platform.interprets_pallas else 2
    pattern = use.pattern
    if pattern.window:
        pattern = dataclasses.replace(pattern, window=min(pattern.window, 40))
    prompt = np.zeros(tokens // 17)
    sequences = [
        np.ones(1),
        np.r_[prompt, np.full(tokens // 8, 1)],
        np.r_[prompt, np.full(tokens * 7 // 12, 2)],
        np.full(tokens // 6, 2),
    ]
    shape = BatchShape(1, tokens, shares_prefixes=pattern.causal)
    [placed] = pack([TokenSequence.reading(ids, 0) for ids in sequences], [range(4)], shape).microbatches
    layout = placed.batch.positions[0], placed.batch.subtree_ends[0]
    heads = kv_heads * use.group
    query, key, value, direction = (
        random.normal(size=(tokens, n, use.head_dim)) for n in (heads, kv_heads, kv_heads, heads)
    )
    qkv = [x.astype(dtype) for x in (query * 2 / use.head_dim**0.5, key, value)]
    sinks = np.float32((2 + random.normal(size=heads)).astype(dtype)) if use.has_sinks else None
    skipped = None
    if pattern.key_group:
        skipped = random.integers(256, size=(tokens, tokens // pattern.key_group // 8 + 1), dtype=np.uint8)
        skipped[:, 0] &= 0xFE  # Each query must see some key.

    def run(
        kernel: str, qkv: list[jax.Array], sinks: Any, layout: Any, skipped: Any, direction: jax.Array
    ) -> list[jax.Array]:
        def attend(qkv: list[jax.Array], sinks: Any) -> jax.Array:
            return attention(kernel, pattern, platform, *qkv, *layout, sinks=sinks, skipped=skipped)

        output, pull_back = jax.vjp(attend, qkv, sinks)
        return jax.tree.leaves([output, pull_back(direction)])

    return Trial(run, (qkv, sinks, layout, skipped, direction.astype(dtype)))

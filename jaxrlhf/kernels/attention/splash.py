"""Splash attention, for TPUs. It skips the blocks in which the mask is off."""

from typing import Any

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxrlhf.kernels.attention.masked import TILE, by_chunks
from jaxrlhf.kernels.attention.patterns import KEPT, Pattern
from jaxrlhf.runtime.platform import Platform

_BLOCK_NAMES = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")


def block_sizes(tokens: int, platform: Platform) -> tuple[int, int]:
    """Large blocks run faster, but where sequences are short most of such a block is masked."""
    if tokens <= 4096:
        block = TILE
    elif tokens < 16_384:
        block = 2 * TILE
    else:
        block = 4 * TILE
    return block, block


def attend(
    pattern: Pattern, platform: Platform, *arrays: jax.Array, sinks: jax.Array | None, skipped: jax.Array | None
) -> jax.Array:
    blocks: dict[str, Any] = dict.fromkeys(_BLOCK_NAMES, block_sizes(len(arrays[0]), platform)[0])

    def of_chunk(query: jax.Array, key: jax.Array, value: jax.Array, *masking: Any) -> jax.Array:
        kernel = splash.make_splash_mqa_single_device(
            pattern.mask(*masking)[None],
            block_sizes=splash.BlockSizes(**blocks),
            attn_logits_soft_cap=pattern.softcap,
            residual_checkpoint_name=KEPT,
            interpret=platform.interprets_pallas,
        )
        # JAX makes this flag an array too, and then branches on it to name a scope.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        tokens = len(query)
        kv_heads = key.shape[1]
        grouped = query.swapaxes(0, 1).reshape(kv_heads, -1, tokens, query.shape[-1])
        own_sinks = None if sinks is None else sinks.astype(query.dtype).reshape(kv_heads, -1)
        # The backward kernels use only one core of a megacore chip, but a mapped axis is split between both.
        output = jax.vmap(lambda *qkv, sinks: kernel(*qkv, sinks=sinks))(
            grouped, key.swapaxes(0, 1), value.swapaxes(0, 1), sinks=own_sinks
        )
        return jax.lax.collapse(output, 0, 2).swapaxes(0, 1)

    return by_chunks(of_chunk, *arrays, skipped=skipped)

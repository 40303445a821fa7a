"""Attention kernels for one packed line: a plain one, splash attention on TPU, and cuDNN's on GPU.

Each takes queries (already scaled), keys and values as [tokens, heads, head_dim], and then the line's positions and
subtree ends. Only the plain one also takes sinks. The fused ones take a mask, so they are given one stretch of queries
at a time, and no array is [tokens, tokens].
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.packing import pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, round_up
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.mixers.blockwise import KEPT, blockwise_attention
from jaxrlhf.models.mixers.patterns import Pattern, Places
from jaxrlhf.runtime.platform import Platform, platform_of

_TILE = 128  # Of both fused kernels.
_STRETCH = 1024
_SPLASH_BLOCK = 256


def is_kernel_output(primitive: Any, *_: Any, name: str = "", **__: Any) -> bool:
    """A checkpoint policy, by which no kernel runs again in the backward pass. cuDNN's output cannot be named."""
    return (primitive.name, name) == ("name", KEPT) or primitive.name == "dot_product_attention_fwd_wrapper"


def kernel_function(name: str, pattern: Pattern, platform: Platform) -> Callable[..., jax.Array]:
    def attend(query: jax.Array, *rest: jax.Array) -> jax.Array:
        block = block_sizes(name, len(query), platform)[1]
        if name == "plain":
            return blockwise_attention(pattern, block, query, *rest)
        fused = (
            _cudnn if name == "cudnn" else functools.partial(_splash, block=block, interpret=platform.interprets_pallas)
        )
        return _by_stretches(functools.partial(fused, pattern), query, *rest)

    return attend


def block_sizes(name: str, tokens: int, platform: Platform) -> tuple[int, int]:
    """How many queries look for the same keys, and how many keys are visited or skipped as one."""
    stretch = _stretch(tokens)
    if name == "cudnn":
        return stretch, 1
    if name == "splash":
        return (_TILE if stretch % _SPLASH_BLOCK else _SPLASH_BLOCK,) * 2
    return (min(platform.attention_block * (1 if tokens < 4096 else 2), tokens),) * 2


def keys_visited(name: str, pattern: Pattern, platform: Platform, *line: np.ndarray) -> float:
    """The mean over a line's slots of the keys that the kernel multiplies each with, seen or not."""
    queries, keys = block_sizes(name, len(line[0]), platform)
    counts = keys * pattern.live(*(Places.in_blocks(block, *line) for block in (queries, keys))).sum(1)
    return float(np.mean([round_up(count, _TILE) for count in counts] if name == "cudnn" else counts))


def _stretch(tokens: int) -> int:
    return min(round_up(tokens, _TILE), _STRETCH)


def _by_stretches(fused: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    *qkv, positions, subtree_ends = arrays
    tokens, stretch = len(positions), _stretch(len(positions))
    places = Places.in_blocks(stretch, positions, subtree_ends)
    query, key, value = (jnp.pad(x, ((0, -tokens % stretch), (0, 0), (0, 0))) for x in qkv)

    # Or the backward pass would keep every stretch's mask.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=is_kernel_output)
    def of_stretch(scanned: tuple[jax.Array, Places]) -> jax.Array:
        return fused(scanned[0], key, value, scanned[1], Places(*(array.ravel() for array in places)))

    stretches = query.reshape(-1, stretch, *query.shape[1:])
    return jax.lax.map(of_stretch, (stretches, places)).reshape(query.shape)[:tokens]


def _cudnn(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, queries: Places, keys: Places
) -> jax.Array:
    """cuDNN skips only what lies past a length, so the keys that any of these queries sees are moved to the front."""
    [live] = pattern.live(queries.at(None), keys.at(np.s_[:, None]))
    tokens = len(live)
    [chosen] = jnp.nonzero(live, size=tokens, fill_value=tokens)

    def front(x: jax.Array) -> jax.Array:
        # Filling also drops the gradient past the length, which cuDNN need not write.
        return x.at[chosen].get(mode="fill", fill_value=0, indices_are_sorted=True)

    return jax.nn.dot_product_attention(
        query,
        front(key),
        front(value),
        mask=pattern.mask(queries, Places(*map(front, keys)))[None, None],
        key_value_seq_lengths=live.sum(dtype=jnp.int32)[None],
        scale=1.0,
        implementation="cudnn",
    )


def _splash(pattern: Pattern, *arrays: Any, block: int, interpret: bool) -> jax.Array:
    """It skips the blocks in which the mask is off."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    *qkv, queries, keys = arrays
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks: dict[str, Any] = dict.fromkeys(names, block)
    kernel = splash.make_splash_mha_single_device(
        pattern.mask(queries, keys)[None],
        block_sizes=splash.BlockSizes(**blocks),
        attn_logits_soft_cap=pattern.softcap,
        residual_checkpoint_name=KEPT,
        interpret=interpret,
    )
    # JAX makes this flag an array too, and then branches on it to name a scope.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    return kernel(*(x.swapaxes(0, 1) for x in qkv)).swapaxes(0, 1)


def choose_kernel(wanted: str, architecture: Architecture, dtype: Any, platform: Platform) -> str:
    obstacle = _obstacle_to_cudnn(architecture, dtype, platform)
    if wanted == "cudnn" and obstacle:
        raise UserError(f"attention='cudnn' needs {obstacle}. Use 'auto' or 'plain'.")
    if wanted == "splash" and not (platform.fused_attention == "splash" or platform.interprets_pallas):
        raise UserError("attention='splash' needs a TPU. Use 'auto', 'cudnn' or 'plain'.")
    needs_plain = architecture.sinks or architecture.relative_positions
    if wanted == "splash" and needs_plain:
        raise UserError("attention='splash' needs a model without sinks or relative positions. Use 'auto' or 'plain'.")
    if wanted != "auto" or needs_plain:
        return "plain" if needs_plain else wanted
    return "splash" if platform.fused_attention == "splash" else "plain" if obstacle else "cudnn"


def _obstacle_to_cudnn(architecture: Architecture, dtype: Any, platform: Platform) -> str | None:
    heads, largest = [layer.head_dim for layer in architecture.layers], platform.largest_cudnn_head
    heads_fit = all(head <= largest and head % 8 == 0 for head in heads)
    needs = {
        "an NVIDIA GPU of compute capability 8.0 or later": platform.fused_attention == "cudnn",
        "dtype='bfloat16'": dtype == jnp.bfloat16,
        "a model without a cap on attention scores": architecture.attention_softcap is None,
        f"a head size that 8 divides, of at most {largest} on this GPU": heads_fit,
        "a model without sinks or relative positions": not (architecture.sinks or architecture.relative_positions),
    }
    return next((need for need, met in needs.items() if not met), None)


@functools.cache
def check_kernel(name: str, pattern: Pattern, group: int, head_dim: int, dtype: Any, device: Any) -> float:
    """Compares a fused kernel with the plain one on the real device, gradients included, and gives the difference."""
    random, prompt = np.random.default_rng(0), np.zeros(70)
    pattern = Pattern(pattern.causal, pattern.window and min(pattern.window, 40), pattern.softcap)
    # Two stretches, with a branch in the first and a sequence that crosses into the second.
    sequences = [np.ones(1), np.r_[prompt, np.full(150, 1)], np.r_[prompt, np.full(700, 2)], np.full(200, 2)]
    shape = BatchShape(1, 1200, shares_prefixes=pattern.causal)
    [placed] = pack([TokenSequence.reading(ids, 0) for ids in sequences], [range(4)], shape).microbatches
    line = placed.batch.positions[0], placed.batch.subtree_ends[0]
    *qkv, direction = (random.normal(size=(shape.tokens, heads, head_dim)) for heads in (2 * group, 2, 2, 2 * group))
    qkv[0] *= 2 / head_dim**0.5

    def results(kernel: str) -> list[np.ndarray]:
        def run(*qkv: jax.Array) -> list[jax.Array]:
            attend = kernel_function(kernel, pattern, platform_of(device))
            output, pull_back = jax.vjp(lambda *qkv: attend(*qkv, *map(jnp.asarray, line)), *qkv)
            return [output, *pull_back(jnp.asarray(direction, dtype))]

        return [np.asarray(x, float) for x in jax.jit(run)(*(jax.device_put(x.astype(dtype), device) for x in qkv))]

    advice = "Set attention='plain' on the models, or pass --attention plain, and please report this."
    try:
        pairs = list(zip(results(name), results("plain"), strict=True))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"The {name} attention kernel does not run here: {error}. {advice}") from error
    error_size = max(float(np.nan_to_num(np.abs(a - b).max() / np.abs(b).max(), nan=np.inf)) for a, b in pairs)
    if error_size > (1e-4 if device.platform == "cpu" and dtype == jnp.float32 else 0.05):
        raise RunError(f"The {name} attention kernel differs from the plain one by {error_size:.1%} here. {advice}")
    return error_size

"""Attention kernels for rows of segments: a plain one, splash attention on TPU, and cuDNN's on GPU.

Each takes [rows, heads, length, head_dim] arrays, with the queries already scaled, and [rows, length] segment ids.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import contract, softcap
from jaxrlhf.runtime.platform import Platform, platform_of

_TPU_LANES = 128


@dataclass(frozen=True)
class Pattern:
    """Which tokens of its own segment a token sees, and the cap on its scores."""

    causal: bool = True
    window: int | None = None
    softcap: float | None = None

    @classmethod
    def of(cls, architecture: Architecture, sliding: bool) -> "Pattern":
        return cls(not architecture.encoder, architecture.window if sliding else None, architecture.attention_softcap)

    def mask(self, segment_ids: jax.Array) -> jax.Array:
        """[rows, length] segment ids to a [rows, queries, keys] mask. Unused cells see each other, and stay finite."""
        cells = jnp.arange(segment_ids.shape[-1])
        distance = cells[:, None] - cells[None, :]
        mask = segment_ids[:, :, None] == segment_ids[:, None, :]
        if self.causal:
            mask &= distance >= 0
        return mask if self.window is None else mask & (distance < self.window)


def masked_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, cap: float | None, arranged: bool = False
) -> jax.Array:
    """Grouped-query attention under a [rows, queries, keys] mask."""
    rows, _, length, head_dim = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, length, head_dim)
    if arranged and length == 1:  # As in `project`, or the whole cache would be repacked.
        turned = jax.lax.optimization_barrier(contract("bhkd,bhgd->bhkg", key, grouped[:, :, :, 0], jnp.float32))
        scores = turned.swapaxes(2, 3)[:, :, :, None]
    else:
        scores = contract("bhgqd,bhkd->bhgqk", grouped, key, jnp.float32)
    scores = softcap(scores, cap)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min), axis=-1)
    return contract("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value).reshape(query.shape)


def _plain(pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array) -> jax.Array:
    return masked_attention(query, key, value, pattern.mask(segment_ids), pattern.softcap)


def _cudnn(pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array) -> jax.Array:
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    mask = pattern.mask(segment_ids)[:, None]
    heads = jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=pattern.causal, implementation="cudnn"
    )
    return heads.swapaxes(1, 2)


def _splash(pattern: Pattern, *arrays: jax.Array, interpret: bool) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    *qkv, segment_ids = arrays
    _, heads, length, _ = qkv[0].shape
    padding = -length % _TPU_LANES
    size = length + padding
    qkv = [jnp.pad(x, ((0, 0), (0, 0), (0, padding), (0, 0))) for x in qkv]
    segment_ids = jnp.pad(segment_ids, ((0, 0), (0, padding)))
    mask: Any = splash.CausalMask((size, size)) if pattern.causal else splash.FullMask((size, size))
    if pattern.window is not None:
        mask = splash.LocalMask((size, size), (pattern.window - 1, 0), offset=0)
    block = next(block for block in (512, 256, _TPU_LANES) if size % block == 0)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks: dict[str, Any] = dict.fromkeys(names, block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        attn_logits_soft_cap=pattern.softcap,
        interpret=interpret,
    )
    return jax.vmap(kernel)(*qkv, splash.SegmentIds(segment_ids, segment_ids))[:, :, :length]


def kernel_function(name: str, pattern: Pattern, platform: Platform) -> Any:
    kernels: dict[str, Any] = {
        "plain": _plain,
        "cudnn": _cudnn,
        "splash": functools.partial(_splash, interpret=platform.interprets_pallas),
    }
    return functools.partial(kernels[name], pattern)


def choose_kernel(wanted: str, architecture: Architecture, dtype: Any, platform: Platform) -> str:
    obstacle = _obstacle_to_cudnn(architecture, dtype, platform)
    if wanted == "cudnn" and obstacle:
        raise UserError(f"attention='cudnn' needs {obstacle}. Use 'auto' or 'plain'.")
    if wanted == "splash" and not (platform.fused_attention == "splash" or platform.interprets_pallas):
        raise UserError("attention='splash' needs a TPU. Use 'auto', 'cudnn' or 'plain'.")
    if wanted != "auto":
        return wanted
    return "splash" if platform.fused_attention == "splash" else "plain" if obstacle else "cudnn"


def _obstacle_to_cudnn(architecture: Architecture, dtype: Any, platform: Platform) -> str | None:
    head, largest = architecture.head_dim, platform.largest_cudnn_head
    needs = {
        "an NVIDIA GPU of compute capability 8.0 or later": platform.fused_attention == "cudnn",
        "dtype='bfloat16'": dtype == jnp.bfloat16,
        "a model without a cap on attention scores": architecture.attention_softcap is None,
        f"a head size that 8 divides, of at most {largest} on this GPU": head <= largest and head % 8 == 0,
    }
    return next((need for need, met in needs.items() if not met), None)


@functools.cache
def check_kernel(name: str, pattern: Pattern, group: int, head_dim: int, dtype: Any, device: Any) -> float:
    """Compares a fused kernel with the plain one on the real device, gradients included, and gives the difference."""
    random, length = np.random.default_rng(0), 2 * _TPU_LANES + 8
    pattern = Pattern(pattern.causal, pattern.window and min(pattern.window, 40), pattern.softcap)
    *qkv, direction = (random.normal(size=(2, heads, length, head_dim)) for heads in (2 * group, 2, 2, 2 * group))
    qkv[0] *= 2 / head_dim**0.5
    segment_ids = np.array([np.repeat([1, 2, 3, 0], [1, 150, 100, 13]), np.ones(length)], np.int32)
    direction *= segment_ids[:, None, :, None] > 0

    def results(kernel: str) -> list[np.ndarray]:
        def run(*qkv: jax.Array) -> list[jax.Array]:
            attend = kernel_function(kernel, pattern, platform_of(device))
            output, pull_back = jax.vjp(lambda *qkv: attend(*qkv, jnp.asarray(segment_ids)), *qkv)
            return [output * (direction != 0), *pull_back(jnp.asarray(direction, dtype))]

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

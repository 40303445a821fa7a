"""DeBERTa's disentangled attention (He et al., 2021), for one packed sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.kernels.attention.patterns import Pattern, Places
from jaxrlhf.kernels.products import contract
from jaxrlhf.kernels.softmax import HIDDEN
from jaxrlhf.models.architecture import RelativePositions
from jaxrlhf.models.mixers.backend import Distances

_BLOCK = 128


def relative_attention(
    spec: RelativePositions, distances: Distances, query: jax.Array, key: jax.Array, value: jax.Array, *tree: jax.Array
) -> jax.Array:
    """A score is query x key, plus query x the distance's key, plus key x the distance's query."""
    tokens = len(query)
    block = min(_BLOCK, tokens)
    keys = Places(jnp.arange(tokens), *tree)
    rows = jnp.asarray(_rows(spec, tokens))
    of_keys = contract("khd,rhd->hkr", key, distances.query, jnp.float32)

    # Without the checkpoint, the backward pass would keep [tokens, tokens].
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(scanned: tuple[jax.Array, Places]) -> jax.Array:
        queries, places = scanned
        row = rows.at[places.positions[:, None] - keys.positions + tokens].get(mode="clip")  # [queries, keys]
        scores = contract("qhd,khd->hqk", queries, key, jnp.float32)
        scores += jnp.take_along_axis(contract("qhd,rhd->hqr", queries, distances.key, jnp.float32), row[None], -1)
        scores += jnp.take_along_axis(of_keys, row.T[None], -1).swapaxes(1, 2)
        weights = jax.nn.softmax(jnp.where(Pattern(causal=False).mask(places, keys), scores, HIDDEN))
        return contract("hqk,khd->qhd", weights.astype(value.dtype), value)

    blocks = jnp.pad(query, ((0, -tokens % block), (0, 0), (0, 0))).reshape(-1, block, *query.shape[1:])
    return jax.lax.map(of_block, (blocks, Places.in_blocks(block, *tree))).reshape(-1, *query.shape[1:])[:tokens]


def _rows(spec: RelativePositions, farthest: int) -> np.ndarray:
    """The embedding's row for each distance from -farthest on."""
    distances = np.arange(-farthest, farthest + 1)
    near = spec.span // 2
    if spec.reach:
        share = np.log(np.maximum(abs(distances), near) / near) / np.log((spec.reach - 1) / near)
        far = np.sign(distances) * (near + np.ceil(share * (near - 1)))
        distances = np.where(abs(distances) <= near, distances, far)
    return np.clip(distances + spec.span, 0, 2 * spec.span - 1).astype(np.int32)

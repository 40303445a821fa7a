"""What a grouped kernel takes.

Rows are sorted by expert, and each expert's are filled up with zeros to whole tiles. So a tile has one expert, and a
row's result does not depend on the other rows. Past the last expert's rows, inputs and results may be anything.

Each kernel's module has `tile_rows` and three products: `forward` (rows x weights^T), `backward` (rows x weights),
and `outer`, which gives each expert's left^T x right.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.runtime.platform import Platform

GROUPED_PRODUCT = "grouped_product"  # The kernels' name in profiles and in compiled programs.


class Tiling(NamedTuple):
    kernel: str
    platform: Platform
    rows: int  # The rows in a tile.
    usual_tiles: int  # The tiles in use under an even load.


class ExpertStack(NamedTuple):
    """One layer's experts, within the weights of several layers. Slicing them out would copy them."""

    weights: jax.Array  # [layers, experts, outputs, inputs]
    layer: Any  # None in the sampler, which has an array for each layer.

    @property
    def flat(self) -> jax.Array:
        return jax.lax.collapse(self.weights, 0, 2)

    @property
    def first(self) -> Any:
        """The place of the layer's first expert in `flat`."""
        return 0 if self.layer is None else self.layer * self.weights.shape[1]


def experts_of_tiles(sizes: jax.Array, tile: int, tiles: int) -> jax.Array:
    """Each tile's expert. A tile that is not in use gets the number of experts, which is past the last."""
    return (sizes.cumsum() <= tile * jnp.arange(tiles)[:, None]).sum(1)


def power_of_two(size: float, least: int, most: int) -> int:
    """The largest power of two up to `size`, clipped to the bounds."""
    exponent = max(int(size).bit_length() - 1, 0)
    return min(max(1 << exponent, least), most)

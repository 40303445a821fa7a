"""The exchange of heads for tokens, for `Mesh.sequence` (DeepSpeed-Ulysses; Jacobs et al., 2023).

Between mixers, a device has some of a packed sequence's tokens, with all heads. Within one, it has all tokens, with
some of the heads. So masks, kernels and recurrences always see the whole sequence.
"""

import math
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.products import padded
from jaxrlhf.runtime.mesh import Axes, constrain, sharding

BY_HEAD: Axes = ("batch", None, "own_heads")
_BY_TOKEN: Axes = ("batch", "tokens", "heads")


@dataclass(frozen=True)
class Exchange:
    """For arrays of [shards, tokens, heads, ...]. Without `Mesh.sequence`, it leaves them as they are.

    Where the devices do not divide the key heads, these are repeated, and each copy serves a part of its group of
    queries. Heads of zeros fill up what is still uneven, and their results are dropped.
    """

    mesh: Mesh
    key_heads: int
    group: int = 1  # Query heads for each key head.

    @property
    def spread_heads(self) -> int:
        """The key heads of all devices together, with copies and zeros."""
        return round_up(self.key_heads * self._copies, self._devices)

    def to_heads(self, x: jax.Array) -> jax.Array:
        """`x` has as many heads as the keys have, or as the queries."""
        if self._devices == 1:
            return x
        outer = x.shape[:2]
        inner = x.shape[3:]
        groups = x.reshape(*outer, self.key_heads, -1, *inner)
        groups = groups.repeat(self._copies, 3) if groups.shape[3] == 1 else padded(groups, 3, self._copies)
        groups = padded(groups.reshape(*outer, self.key_heads * self._copies, -1, *inner), 2, self._devices)
        return self._swapped(groups.reshape(*outer, -1, *inner), _BY_TOKEN, BY_HEAD)

    def to_tokens(self, x: jax.Array) -> jax.Array:
        """Undoes `to_heads` of the queries."""
        if self._devices == 1:
            return x
        outer = x.shape[:2]
        inner = x.shape[3:]
        groups = self._swapped(x, BY_HEAD, _BY_TOKEN).reshape(*outer, self.spread_heads, -1, *inner)
        groups = groups[:, :, : self.key_heads * self._copies].reshape(*outer, self.key_heads, -1, *inner)
        return groups[:, :, :, : self.group].reshape(*outer, -1, *inner)

    @property
    def _devices(self) -> int:
        sizes = self.mesh.shape
        return sizes["sequence"] * sizes["tensor"] if sizes["sequence"] > 1 else 1

    @property
    def _copies(self) -> int:
        """The number of copies of each key head: the fewest that leave a device the least work."""

        def own_queries(copies: int) -> int:
            return math.ceil(self.key_heads * copies / self._devices) * math.ceil(self.group / copies)

        return min(range(1, self._devices + 1), key=own_queries)

    def _swapped(self, x: jax.Array, before: Axes, after: Axes) -> jax.Array:
        if x.shape[1] % self.mesh.shape["sequence"]:  # Then each device has all tokens, as in some decoding steps.
            return constrain(constrain(x, self.mesh, *before), self.mesh, *after)
        split, joined = (2, 1) if after == BY_HEAD else (1, 2)

        def swap(own: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(own, "sequence", split, joined, tiled=True)

        given, wanted = (sharding(self.mesh, x.shape, axes).spec for axes in (before, after))
        return jax.shard_map(swap, mesh=self.mesh, in_specs=given, out_specs=wanted, check_vma=False)(x)

"""Grouped products, on one device: each expert's MLP on just the tokens that chose it.

The choices are sorted by expert and cut into tiles, and a loop visits the tiles in use. So no token is dropped, and
work follows the load. JAX cannot differentiate a loop of unknown length, hence the custom gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.models.architecture import Experts
from jaxrlhf.models.layers import ACTIVATIONS, contract, project
from jaxrlhf.runtime.platform import Platform

# Its name in profiles and in compiled programs. Its turns under an even load follow, for `plan` to count.
TILE_LOOP = "expert_tiles_"
PRODUCTS = "expert_products"  # The name under which the backward pass may keep the first product.


class ExpertWeights(NamedTuple):
    up: jax.Array  # [experts, 2 x size, hidden], the gate first.
    down: jax.Array  # [experts, hidden, size]
    up_bias: jax.Array | None


class Tiling(NamedTuple):
    spec: Experts
    activation: str
    experts: int  # In one tile.
    rows: int  # Of each of those.
    usual_turns: int
    arranged: bool

    @classmethod
    def of(cls, spec: Experts, activation: str, tokens: int, own_experts: int, platform: Platform) -> "Tiling":
        """Where reading the weights takes all the time, as in decoding, one turn serves all experts."""
        load, (least, most) = tokens * spec.active / spec.count, platform.expert_rows
        if load <= platform.light_expert_load:
            return cls(spec, activation, own_experts, min(_power_of_two(max(4 * load, least)), tokens), 1, False)
        rows = min(max(_power_of_two(load / 2), least), most, tokens)
        turns = round(own_experts * max(load / rows + 0.5, 1))  # An expert's last tile is half full.
        return cls(spec, activation, 1, rows, turns, platform.arranges_products)

    def activate(self, raised: jax.Array, gates: jax.Array) -> jax.Array:
        gate, up = jnp.split(raised.astype(jnp.float32), 2, axis=-1)
        if self.spec.clamped:
            slope, limit = self.spec.clamped
            gate = jnp.minimum(gate, limit)
            inner = gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)
        else:
            inner = ACTIVATIONS[self.activation](gate) * up
        return (inner * gates[..., None]).astype(raised.dtype)

    def product(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        if self.experts > 1:
            return contract("eri,eoi->ero", rows, weights)
        return project(rows[0], weights[0], arranged=self.arranged)[None]


class _Tile(NamedTuple):
    choices: jax.Array  # [experts, rows]: places in the flattened [tokens, active], and past them in an empty row.
    first_expert: jax.Array

    def own(self, weights: Any) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, self.first_expert, len(self.choices)), weights)

    def rows(self, array: jax.Array, choices_per_row: int = 1) -> jax.Array:
        return array.at[self.choices // choices_per_row].get(mode="fill", fill_value=0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_mlps(
    tiling: Tiling, x: jax.Array, weights: ExpertWeights, gates: jax.Array, chosen: jax.Array
) -> jax.Array:
    """[tokens, hidden] to the sum of its experts' outputs. `gates` and `chosen` are [tokens, active].

    A choice outside the range of these experts is passed over.
    """
    return _through(tiling, x, weights, gates, chosen, None)[0]


def _through(
    tiling: Tiling, x: jax.Array, weights: ExpertWeights, gates: jax.Array, chosen: jax.Array, kept: Any
) -> tuple[jax.Array, Any]:
    def add(tile: _Tile, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (sums, kept), own = state, tile.own(weights)
        raised = tiling.product(tile.rows(x, tiling.spec.active), own.up)
        raised = raised if own.up_bias is None else raised + own.up_bias[:, None]
        output = tiling.product(tiling.activate(raised, tile.rows(gates.ravel())), own.down)
        kept = None if kept is None else kept.at[tile.choices].set(raised, mode="drop")
        return _add_to_tokens(tiling, sums, tile, output), kept

    sums, kept = _over_tiles(tiling, chosen, len(weights.up), add, (_no_sums(tiling, x), kept))
    return _summed(sums, x), kept


def _forward(tiling: Tiling, *inputs: Any) -> tuple[jax.Array, Any]:
    x, weights, gates, chosen = inputs
    output, kept = _through(tiling, x, weights, gates, chosen, jnp.zeros((chosen.size, weights.up.shape[1]), x.dtype))
    return output, (*inputs, checkpoint_name(kept, PRODUCTS))


def _backward(tiling: Tiling, saved: Any, d_output: jax.Array) -> tuple[jax.Array, ExpertWeights, jax.Array, None]:
    """The compiler drops the sums for frozen weights, as nothing reads them."""
    x, weights, gates, chosen, kept = saved

    def add(tile: _Tile, state: tuple[Any, ...]) -> tuple[Any, ...]:
        (d_x, d_weights, d_gates), own = state, tile.own(weights)
        rows, d_rows = tile.rows(x, tiling.spec.active), tile.rows(d_output, tiling.spec.active)
        inner, pull_back = jax.vjp(tiling.activate, tile.rows(kept), tile.rows(gates.ravel()))
        d_raised, d_gate = pull_back(contract("erh,ehf->erf", d_rows, own.down))
        d_raised = jax.lax.optimization_barrier(d_raised) if tiling.arranged else d_raised  # As in `project`.
        d_own = ExpertWeights(
            contract("erf,erh->efh", d_raised, rows, jnp.float32),
            contract("erh,erf->ehf", d_rows, inner, jnp.float32),
            None if own.up_bias is None else d_raised.sum(1, jnp.float32),
        )

        def added(sums: jax.Array, part: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(sums, tile.own(sums) + part, tile.first_expert, 0)

        d_x = _add_to_tokens(tiling, d_x, tile, contract("erf,efh->erh", d_raised, own.up))
        return d_x, jax.tree.map(added, d_weights, d_own), d_gates.at[tile.choices].set(d_gate, mode="drop")

    start = _no_sums(tiling, x), jax.tree.map(lambda w: jnp.zeros(w.shape), weights), jnp.zeros(gates.size)
    d_x, d_weights, d_gates = _over_tiles(tiling, chosen, len(weights.up), add, start)
    return _summed(d_x, x), jax.tree.map(lambda w: w.astype(x.dtype), d_weights), d_gates.reshape(gates.shape), None


def _over_tiles(tiling: Tiling, chosen: jax.Array, count: int, add: Callable[[_Tile, Any], Any], start: Any) -> Any:
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    order, loads = jnp.argsort(experts), jnp.bincount(experts, length=count + 1)[:count]
    starts, loads = (array.reshape(-1, tiling.experts, 1) for array in (loads.cumsum() - loads, loads))
    tiles = -(-loads.max((1, 2)) // tiling.rows)  # For each group of experts.
    ends = tiles.cumsum()

    def turn(number: jax.Array, state: Any) -> Any:
        group = (ends <= number).sum()
        rows = (number - ends[group] + tiles[group]) * tiling.rows + jnp.arange(tiling.rows)
        choices = jnp.where(rows < loads[group], order.at[starts[group] + rows].get(mode="clip"), len(order))
        return add(_Tile(choices, group * tiling.experts), state)

    with jax.named_scope(f"{TILE_LOOP}{tiling.usual_turns}"):
        return jax.lax.fori_loop(0, ends[-1], turn, start)


def _lanes(tiling: Tiling) -> int:
    """A tile of several experts can hold a token twice. Each choice then has its own sum, so the order is fixed."""
    return tiling.spec.active if tiling.experts > 1 else 1


def _no_sums(tiling: Tiling, x: jax.Array) -> jax.Array:
    return jnp.zeros((len(x) * _lanes(tiling), x.shape[1]))


def _add_to_tokens(tiling: Tiling, sums: jax.Array, tile: _Tile, rows: jax.Array) -> jax.Array:
    return sums.at[tile.choices // (tiling.spec.active // _lanes(tiling))].add(rows.astype(sums.dtype), mode="drop")


def _summed(sums: jax.Array, x: jax.Array) -> jax.Array:
    return sums.reshape(len(x), -1, x.shape[1]).sum(1).astype(x.dtype)


def _power_of_two(size: float) -> int:
    return 1 << max(math.floor(math.log2(size)), 0)


grouped_mlps.defvjp(_forward, _backward)

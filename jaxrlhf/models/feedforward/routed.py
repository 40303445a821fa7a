"""The routed experts on one device: each one's MLP on just the tokens that chose it. No token is dropped."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.grouped.choice import grouped_product
from jaxrlhf.kernels.grouped.groups import ExpertStack, Tiling, experts_of_tiles
from jaxrlhf.kernels.products import contract
from jaxrlhf.models.architecture import Experts
from jaxrlhf.models.layers import ACTIVATIONS

PRODUCTS = "expert_products"  # The name under which the backward pass may keep the first product.
_USUAL_EXCESS = 1.5
_ROWS_WORTH_A_BRANCH = 16_384


class LowRank(NamedTuple):
    """An adapter on each expert."""

    a: Any  # [experts, rank, inputs]
    b: Any  # [experts, outputs, rank]


class ExpertWeights(NamedTuple):
    up: Any  # [experts, 2 x size, hidden], the gate first.
    down: Any  # [experts, hidden, size]
    up_bias: Any = None
    up_lora: LowRank | None = None
    down_lora: LowRank | None = None


class Routed(NamedTuple):
    spec: Experts
    activation: str
    tiling: Tiling
    lora_scale: float


class _Trained(NamedTuple):
    """The inputs that get a gradient."""

    x: jax.Array  # [tokens, hidden]
    gates: jax.Array  # [tokens, active]
    weights: ExpertWeights


class _Fixed(NamedTuple):
    experts: jax.Array  # [tokens x active]: each choice's expert, or the number of experts if another device has it.
    loads: jax.Array  # [experts]
    up: ExpertStack
    down: ExpertStack


def routed_mlps(
    routed: Routed, x: jax.Array, gates: jax.Array, chosen: jax.Array, weights: ExpertWeights, *stacks: ExpertStack
) -> jax.Array:
    """The weighted sum of each token's experts' outputs, as [tokens, hidden]. Other devices' experts are skipped."""
    count = len(weights.up)
    tile = routed.tiling.rows
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    loads = (experts == jnp.arange(count)[:, None]).sum(1)
    trained = _Trained(x, gates, weights)
    fixed = _Fixed(experts, loads, *stacks)

    def rows_for(choices: float) -> int:
        return round_up(choices + min(count, choices) * (tile - 1), tile)

    # With a share of the experts, a device may get all choices, but it seldom gets much more than its share.
    usual = rows_for(_USUAL_EXCESS * chosen.size * count / routed.spec.count)
    most = rows_for(chosen.size)
    if most - usual < _ROWS_WORTH_A_BRANCH:
        return _through(routed, most, trained, fixed)
    return _in_fewest_rows(routed, (usual, most), trained, fixed)


def _through(routed: Routed, rows: int, trained: _Trained, fixed: _Fixed) -> jax.Array:
    x, gates, weights = trained
    tiling = routed.tiling
    choices = len(fixed.experts)
    sizes = _in_whole_tiles(fixed.loads, tiling)
    tile_experts = experts_of_tiles(sizes, tiling.rows, rows // tiling.rows)

    def product(inputs: jax.Array, own: jax.Array, stack: ExpertStack, lora: LowRank | None) -> jax.Array:
        y = grouped_product(tiling, inputs, own, stack, sizes)
        return y if lora is None else y + _low_rank_product(inputs, lora, routed.lora_scale, tile_experts)

    # The maps from choices to rows and back. An index past the end stands for none.
    order = jnp.argsort(fixed.experts)
    padding_before = jnp.cumulative_sum(sizes - fixed.loads, include_initial=True)
    sorted_rows = jnp.arange(choices) + padding_before.at[-1].set(rows)[fixed.experts[order]]
    row_of_choice = jnp.zeros(choices, int).at[order].set(sorted_rows, unique_indices=True)
    choice_of_row = jnp.full(rows, choices).at[sorted_rows].set(order, mode="drop", unique_indices=True)
    token_of_row = choice_of_row[:, None] // gates.shape[1]
    rows_of_token = row_of_choice.reshape(gates.shape)

    raised = product(_gathered(x, token_of_row, rows_of_token), weights.up, fixed.up, weights.up_lora)
    raised = checkpoint_name(raised, PRODUCTS)
    if weights.up_bias is not None:
        row_experts = tile_experts.repeat(tiling.rows)
        raised += weights.up_bias.astype(jnp.float32).at[row_experts].get(mode="fill", fill_value=0)
    row_gates = _gathered(gates.reshape(-1, 1), choice_of_row[:, None], row_of_choice[:, None])
    inner = (_activated(routed, raised) * row_gates).astype(x.dtype)
    return _gathered(product(inner, weights.down, fixed.down, weights.down_lora), rows_of_token, token_of_row)


def _low_rank_product(rows: jax.Array, lora: LowRank, scale: float, tile_experts: jax.Array) -> jax.Array:
    """The factors are small enough to copy for each tile, so any rank works without a kernel."""
    a, b = (_for_each_tile(factor, tile_experts, len(factor)) for factor in lora)
    tiles = rows.reshape(len(tile_experts), -1, rows.shape[1])
    low = contract("tni,tri->tnr", tiles, a) * scale
    return contract("tnr,tor->tno", low, b).reshape(len(rows), -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _for_each_tile(factor: jax.Array, tile_experts: jax.Array, count: int) -> jax.Array:
    return factor.at[tile_experts].get(mode="fill", fill_value=0)


def _summed_by_expert(count: int, tile_experts: jax.Array, d_tiles: jax.Array) -> tuple[jax.Array, None]:
    """A product, as a scatter would add in no fixed order. A tile that is not in use may hold NaN."""
    d_tiles = jnp.where((tile_experts < count)[:, None, None], d_tiles, 0)
    return contract("te,tij->eij", jax.nn.one_hot(tile_experts, count, dtype=d_tiles.dtype), d_tiles), None


_for_each_tile.defvjp(lambda factor, tiles, count: (_for_each_tile(factor, tiles, count), tiles), _summed_by_expert)


def _in_whole_tiles(loads: jax.Array, tiling: Tiling) -> jax.Array:
    return -(-loads // tiling.rows) * tiling.rows


def _activated(routed: Routed, raised: jax.Array) -> jax.Array:
    gate, up = jnp.split(raised.astype(jnp.float32), 2, axis=-1)
    if not routed.spec.clamped:
        return ACTIVATIONS[routed.activation](gate) * up
    slope, limit = routed.spec.clamped
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)


@jax.custom_vjp
def _gathered(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Row i is the sum of the rows `sources[i]` of x, and `targets[j]` names the rows that row j of x goes to.

    So the gradient is a gather too. A scatter would be slower, and on a GPU would add in no fixed order.
    """
    return x.at[sources].get(mode="fill", fill_value=0).sum(1, jnp.float32).astype(x.dtype)


_gathered.defvjp(
    lambda x, sources, targets: (_gathered(x, sources, targets), (targets, sources)),
    lambda swapped, d_output: (_gathered(d_output, *swapped), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_fewest_rows(routed: Routed, row_counts: tuple[int, int], trained: _Trained, fixed: _Fixed) -> jax.Array:
    """JAX's own gradient of a branch would fill the larger branch's arrays with zeros whenever the smaller runs."""
    branches = (functools.partial(_through, routed, rows) for rows in row_counts)
    return jax.lax.cond(_fits(routed, row_counts[0], fixed), *branches, trained, fixed)


def _branching_forward(routed: Routed, row_counts: tuple[int, int], *inputs: Any) -> tuple[jax.Array, Any]:
    return _in_fewest_rows(routed, row_counts, *inputs), inputs


def _branching_backward(routed: Routed, row_counts: tuple[int, int], saved: Any, d_output: jax.Array) -> Any:
    trained, fixed = saved

    def gradient(rows: int) -> _Trained:
        _, pull_back = jax.vjp(lambda trained: _through(routed, rows, trained, fixed), trained)
        [d_trained] = pull_back(d_output)
        return d_trained

    branches = (functools.partial(gradient, rows) for rows in row_counts)
    return jax.lax.cond(_fits(routed, row_counts[0], fixed), *branches), None


def _fits(routed: Routed, rows: int, fixed: _Fixed) -> jax.Array:
    return _in_whole_tiles(fixed.loads, routed.tiling).sum() <= rows


_in_fewest_rows.defvjp(_branching_forward, _branching_backward)

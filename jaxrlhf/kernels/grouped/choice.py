"""The grouped kernels by name, what each needs, their gradient, and their trial."""

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.shapes import round_up
from jaxrlhf.kernels.costs import PER_CALL, costing
from jaxrlhf.kernels.grouped.groups import ExpertStack, Tiling
from jaxrlhf.kernels.proofs import Candidate, Trial, choose, hopper_needs, kernel_module
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform

_HOPPER_MULTIPLE = 64


def tiling_for(kernel: str, load: float, experts: int, platform: Platform, *, is_sampler: bool) -> Tiling:
    """`load` is the rows that an expert gets on average."""
    rows = kernel_module("grouped", kernel).tile_rows(load, platform, is_sampler=is_sampler)
    tiles = max(load / rows + 0.5, min(load, 1))  # An expert's last tile is half full.
    return Tiling(kernel, platform, rows, max(round(experts * tiles), 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_product(tiling: Tiling, rows: jax.Array, own: jax.Array, stack: ExpertStack, sizes: jax.Array) -> jax.Array:
    """[rows, inputs] to [rows, outputs]. The weights are read in `stack`, and their gradient goes to `own`.

    `own` is the layer's slice of the stack. Nothing reads it, so the compiler never makes it.
    """
    with _costing(tiling, stack):
        return kernel_module("grouped", tiling.kernel).forward(tiling, rows, stack, sizes)


def _forward(tiling: Tiling, rows: jax.Array, own: jax.Array, stack: ExpertStack, sizes: jax.Array) -> Any:
    return grouped_product(tiling, rows, own, stack, sizes), (rows, stack, sizes)


def _backward(tiling: Tiling, saved: Any, d_output: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    """The compiler drops the gradient of frozen weights, as nothing reads it."""
    rows, stack, sizes = saved
    kernel = kernel_module("grouped", tiling.kernel)
    if tiling.platform.arranges_products:  # As in `project`.
        d_output = jax.lax.optimization_barrier(d_output)
    with _costing(tiling, stack):
        return kernel.backward(tiling, d_output, stack, sizes), kernel.outer(tiling, d_output, rows, sizes), None, None


grouped_product.defvjp(_forward, _backward)


def _costing(tiling: Tiling, stack: ExpertStack) -> AbstractContextManager[None]:
    """A scope that declares the cost of any one of the three products, under an even load."""
    _, experts, outputs, inputs = stack.weights.shape
    rows = tiling.usual_tiles * tiling.rows
    values = min(experts, tiling.usual_tiles) * outputs * inputs + rows * (outputs + inputs)
    return costing(PER_CALL, 2 * rows * outputs * inputs, values * stack.weights.dtype.itemsize)


def choose_grouped(wanted: str, shapes: Collection[tuple[int, int]], dtype: Any, context: Context) -> str:
    """`shapes` has the outputs and inputs of the experts' matrices, as one device holds them."""
    platform = context.platform
    sizes_fit = not np.any(np.mod(list(shapes), _HOPPER_MULTIPLE))
    hopper = hopper_needs(dtype, platform)
    hopper[f"experts whose sizes on a device are multiples of {_HOPPER_MULTIPLE}"] = sizes_fit
    candidates = [Candidate("hopper", hopper), Candidate("megablox", {"a TPU": platform.can_run("megablox")})]
    return choose("experts", wanted, candidates if shapes else [], shapes, _difference, dtype, context)


@functools.cache
def _difference(kernel: str, shape: tuple[int, int], dtype: Any, platform: Platform, device: Any) -> float:
    return grouped_trial(shape, dtype, platform).difference(kernel, device)


def grouped_trial(shape: tuple[int, int], dtype: Any, platform: Platform, loads: Any = (150, 0, 3)) -> Trial:
    """The sampler's product, and a pass's with its gradients, for the second of two layers."""
    random = np.random.default_rng(0)
    loads = np.array(loads)
    weights = random.standard_normal((2, len(loads), *shape), np.float32) / shape[1] ** 0.5
    rows, direction = (random.normal(size=(loads.sum(), width)) for width in shape[::-1])

    def run(kernel: str, rows: jax.Array, weights: jax.Array, direction: jax.Array) -> list[jax.Array]:
        def through(rows: jax.Array, own: jax.Array, stack: ExpertStack) -> jax.Array:
            tiling = tiling_for(kernel, loads.mean(), len(loads), platform, is_sampler=stack.layer is None)
            sizes = np.array([round_up(load, tiling.rows) for load in loads], np.int32)
            starts = sizes.cumsum() - sizes
            places = np.concatenate([start + np.arange(n) for start, n in zip(starts, loads, strict=True)])
            spread = jnp.zeros((sizes.sum() + tiling.rows, rows.shape[1]), dtype).at[places].set(rows)
            return grouped_product(tiling, spread, own, stack, jnp.asarray(sizes))[places]

        stack = ExpertStack(weights, jnp.ones((), jnp.int32))
        output, pull_back = jax.vjp(lambda rows, own: through(rows, own, stack), rows, weights[1])
        return [through(rows, weights[0], ExpertStack(weights[:1], None)), output, *pull_back(direction)]

    return Trial(run, tuple(x.astype(dtype) for x in (rows, weights, direction)))

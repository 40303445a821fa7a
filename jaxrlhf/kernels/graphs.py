"""Checks a loop in a CUDA graph before use. Whether it can be captured depends on the driver and on NCCL."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrlhf.kernels.paged.choice import PagedUse, paged_trial
from jaxrlhf.kernels.products import contract
from jaxrlhf.kernels.proofs import Trial, difference, failure_of
from jaxrlhf.log import logger
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import Axes, abstract_array, batch_shards
from jaxrlhf.runtime.platform import Platform
from jaxrlhf.runtime.programs import Program

_WIDTH = 256
_STEPS = 3


def graphs_work(mesh: Mesh, kernel: str, context: Context) -> bool:
    """Whether decoding may run as one graph. All hosts must call it."""
    if not context.platform.has_graphs or context.proof_device is None:
        return True
    own = failure_of(lambda: graph_difference(mesh, kernel, context.platform), 0.05)
    failures = [failure for failure in hosts.gather(own) if failure]
    if failures:
        logger.warning(
            f"A loop in a CUDA graph {failures[0]}. Decoding goes on without one, more slowly. Please report this."
        )
    return not failures


@functools.cache
def graph_difference(mesh: Mesh, kernel: str, platform: Platform) -> float:
    """How much a graph changes a small loop like decoding's: the paged kernel, a product, and a shared stop test."""
    trial = paged_trial(PagedUse(1, 64, None), jnp.bfloat16, platform)
    x = np.random.default_rng(0).normal(size=(batch_shards(mesh), _WIDTH, _WIDTH)).astype(jnp.bfloat16)
    inputs = x, np.full(len(x), _STEPS, np.int32), jax.tree.map(np.asarray, trial.inputs)

    def abstract(arrays: Any, axes: Axes) -> Any:
        return jax.tree.map(
            lambda x: abstract_array(mesh, x.shape, jax.dtypes.canonicalize_dtype(x.dtype), axes), arrays
        )

    described = (*abstract(inputs[:2], ("batch",)), abstract(inputs[2], ()))

    def result(is_one_graph: bool) -> jax.Array:
        loop = functools.partial(_loop, mesh, kernel, trial)
        program = Program("graph trial", loop, described, abstract_array(mesh, (), jnp.float32).sharding)
        program.is_one_graph = is_one_graph
        results = [program(*inputs) for _ in range(3)]
        return results[-1]  # The first call may run without the graph.

    return difference([result(is_one_graph=True)], [result(is_one_graph=False)])


def _loop(mesh: Mesh, kernel: str, trial: Trial, x: jax.Array, steps: jax.Array, paged: Any) -> jax.Array:
    whole = jax.sharding.PartitionSpec()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    def attend(scale: jax.Array, paged: Any) -> jax.Array:
        pool, *works = paged
        return trial.run(kernel, pool * scale, *works)[0].mean()

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, steps = state
        return x + jnp.tanh(contract("sij,sjk->sik", x, x) / _WIDTH + attend(x[0, 0, 0], paged)), steps - 1

    return jax.lax.while_loop(lambda state: state[1].sum() > 0, step, (x, steps))[0]

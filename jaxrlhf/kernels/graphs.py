"""A CUDA graph that holds a loop must prove itself too: whether it can be captured depends on the driver and NCCL."""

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
from jaxrlhf.runtime.mesh import abstract_array, batch_shards
from jaxrlhf.runtime.platform import Platform
from jaxrlhf.runtime.programs import Program

_WIDTH, _STEPS = 256, 3


def graphs_work(mesh: Mesh, kernel: str, context: Context) -> bool:
    """Whether decoding may run as one graph. All hosts must call it."""
    if not context.platform.has_graphs or context.proof_device is None:
        return True
    own = failure_of(lambda: graph_difference(mesh, kernel, context.platform), 0.05)
    for failure in filter(None, hosts.gather(own)):
        logger.warning(
            f"A loop in a CUDA graph {failure}. Decoding goes on without one, more slowly. Please report this."
        )
        return False
    return True


@functools.cache
def graph_difference(mesh: Mesh, kernel: str, platform: Platform) -> float:
    """A small loop like that of decoding: the paged kernel, a product, and an end on which the devices agree."""
    trial = paged_trial(PagedUse(1, 64, None), jnp.bfloat16, platform)
    x = np.random.default_rng(0).normal(size=(batch_shards(mesh), _WIDTH, _WIDTH)).astype(jnp.bfloat16)
    inputs = x, np.full(len(x), _STEPS, np.int32), jax.tree.map(np.asarray, trial.inputs)
    described = tuple(
        jax.tree.map(
            lambda x, axes=axes: abstract_array(mesh, x.shape, jax.dtypes.canonicalize_dtype(x.dtype), axes), part
        )
        for part, axes in zip(inputs, [("batch",), ("batch",), ()], strict=True)
    )
    found = []
    for is_one_graph in (True, False):
        loop = functools.partial(_loop, mesh, kernel, trial)
        program = Program("graph trial", loop, described, abstract_array(mesh, (), jnp.float32).sharding)
        program.is_one_graph = is_one_graph
        found.append([program(*inputs) for _ in range(3)][-1:])  # The first call may run without the graph.
    return difference(*found)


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

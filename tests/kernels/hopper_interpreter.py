"""Runs every kernel in Mosaic GPU in Pallas's interpreter.

That works by ordered callbacks, which `jax.checkpoint` refuses, and it cannot serve two devices at once. So each call
leaves its program through one pure callback, and is interpreted on a CPU client of its own.
"""

import concurrent.futures
import dataclasses

import jax
import numpy as np

from jaxrlhf.runtime.platform import CPU

PLATFORM = dataclasses.replace(CPU, kernels=("hopper",))


def install(setattr=setattr):
    from jax._src import xla_bridge
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
    from jax.experimental.pallas import mosaic_gpu

    real, device = mosaic_gpu.kernel, xla_bridge.make_cpu_client().devices()[0]
    thread = concurrent.futures.ThreadPoolExecutor(1)

    def kernel(body, *, out_type, **options):
        interpreted = jax.jit(real(body, out_type=out_type, interpret=InterpretGPUParams(), **options))

        def run(inputs):
            with jax.default_device(device):
                return jax.tree.map(np.asarray, interpreted(*jax.device_put(inputs, device)))

        def on_host(*inputs):
            return thread.submit(run, jax.tree.map(np.asarray, inputs)).result()

        return lambda *inputs: jax.pure_callback(on_host, out_type, *inputs)

    setattr(mosaic_gpu, "kernel", kernel)

"""Runs a function of a model over packed microbatches, with or without its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.data.batches import Batch, BatchShape, Microbatch, Packed
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.runtime.context import Meter
from jaxrlhf.runtime.mesh import describe, sharding
from jaxrlhf.runtime.programs import Program, shardings_of

# On devices, arrays with a value for each target are [shards, targets]. On the host they are [queries, targets] grids.
PerTarget = dict[str, jax.Array]
Grids = dict[str, np.ndarray]


class _Pass:
    def __init__(self, network: Network, shape: BatchShape, inputs: tuple[str, ...], meter: Meter) -> None:
        self.network, self.shape, self._meter = network, shape, meter
        per_target = describe(network.mesh, (shape.shards, shape.tokens), jnp.float32, ("batch",))
        self._described = (network.describe_batch(shape), dict.fromkeys(inputs, per_target))
        self._replicated = sharding(network.mesh, (), ())

    def _run(self, packed: Packed, inputs: dict[str, Any], call: Callable[[Batch, Grids], PerTarget]) -> Grids:
        grids: Grids = {}

        def collect(microbatch: Microbatch, outputs: PerTarget) -> None:
            for name, values in jax.device_get(outputs).items():
                if name not in grids:
                    grids[name] = np.zeros((*packed.grid_shape, *values.shape[2:]), np.float32)
                microbatch.put(values, grids[name])

        # One microbatch is queued behind the running one: the devices never wait, and memory stays bounded.
        running = []
        for microbatch in packed.microbatches:
            taken = {name: microbatch.take(values) for name, values in inputs.items()}
            running.append((microbatch, call(microbatch.batch, taken)))
            if len(running) > 1:
                collect(*running.pop(0))
        for last in running:
            collect(*last)
        return grids


class ForwardPass(_Pass):
    """`fn(model, batch, **inputs)` gives named arrays with a value for each target."""

    def __init__(
        self,
        name: str,
        network: Network,
        shape: BatchShape,
        fn: Callable[..., PerTarget],
        meter: Meter,
        inputs: tuple[str, ...] = (),
    ) -> None:
        super().__init__(network, shape, inputs, meter)

        def forward(weights: Weights, batch: Batch, inputs: PerTarget) -> PerTarget:
            return fn(network.bind(weights), batch, **inputs)

        self.program = Program(
            name, forward, (network.shapes, *self._described), self._replicated, transient=self._described
        )

    def __call__(self, weights: Weights, packed: Packed, **inputs: Any) -> Grids:
        """Each input is a grid, a value for each query, or one value for all."""
        self._meter.flops += self.network.forward_flops(packed.token_count, packed.target_count)
        return self._run(packed, inputs, lambda batch, taken: self.program(weights, batch, taken))


class GradientPass(_Pass):
    """Like `ForwardPass`, and adds the gradient of the sum of the output "loss" to an accumulator."""

    def __init__(
        self,
        name: str,
        network: Network,
        shape: BatchShape,
        fn: Callable[..., PerTarget],
        meter: Meter,
        inputs: tuple[str, ...],
    ) -> None:
        super().__init__(network, shape, inputs, meter)

        def accumulate(total: Weights, weights: Weights, batch: Batch, inputs: PerTarget) -> tuple[Weights, PerTarget]:
            def loss(trainable: Weights) -> tuple[jax.Array, PerTarget]:
                outputs = fn(network.bind(weights | trainable), batch, **inputs)
                return outputs["loss"].sum(where=batch.target_mask), outputs

            trainable = {name: weights[name] for name in total}
            if network.compute.dtype != jnp.float32:  # The layers' gradients come in that precision, and whole.
                gradients, outputs = jax.grad(loss, has_aux=True)(trainable)
                return jax.tree.map(jnp.add, total, gradients), outputs
            # Each layer's gradient is added where it belongs as soon as it is made.
            _, pull_back, outputs = jax.vjp(loss, trainable, has_aux=True)
            sums = {name: jax.new_ref(array) for name, array in total.items()}
            pull_back.with_refs(sums)(jnp.ones(()))  # type: ignore[attr-defined]
            return {name: jax.ref.freeze(ref) for name, ref in sums.items()}, outputs

        described = (network.trainable, network.shapes, *self._described)
        self.program = Program(
            name,
            accumulate,
            described,
            (shardings_of(network.trainable), self._replicated),
            (0,),
            (network.trainable, self._described),
        )

    def __call__(self, weights: Weights, gradients: Weights, packed: Packed, **inputs: Any) -> Grids:
        """Updates the dictionary `gradients` in place: its arrays are donated."""
        passes = 2 if self.network.adapters else 3  # Frozen weights need no gradient of their own.
        self._meter.flops += passes * self.network.forward_flops(packed.token_count, packed.target_count)

        def call(batch: Batch, taken: Grids) -> PerTarget:
            total, outputs = self.program(gradients, weights, batch, taken)
            gradients.update(total)
            return outputs

        return self._run(packed, inputs, call)

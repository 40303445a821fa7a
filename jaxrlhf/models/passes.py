"""Runs a function of a model over packed microbatches, with or without its gradient."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.batching.microbatches import Microbatch, Packed, PlacedMicrobatch
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.models.routing import RoutingRecord
from jaxrlhf.runtime.context import Meter
from jaxrlhf.runtime.mesh import abstract_array, sharding
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.runtime.programs import Program, shardings_of

# Arrays with a value for each target: [shards, targets] on devices, and flat on the host, sequence after sequence.
PerTarget = dict[str, jax.Array]
Outputs = dict[str, np.ndarray]

REPLAYED = "replayed_experts"  # An input that the pass itself takes: see `RoutingRecord`.
_LOADS = "expert_loads"  # [layers, experts], and so not for each target.


class _Pass(abc.ABC):
    """`fn(model, batch, **inputs)` gives named arrays with a value for each target.

    It also gets each of the `frozen` networks as a model, by its name. A call gives their weights under those names.
    """

    @allocating_for("passes")
    def __init__(
        self,
        name: str,
        network: Network,
        shape: BatchShape,
        fn: Callable[..., PerTarget],
        meter: Meter,
        inputs: tuple[str, ...] = (),
        frozen: Mapping[str, Network] | None = None,
        *,
        balance_coef: float = 0.0,
    ) -> None:
        self.network = network
        self._fn = fn
        self._meter = meter
        self._balance_coef = balance_coef
        self.shape = network.suited(shape)
        self._frozen = dict(frozen or {})
        self._frozen_shapes = {role: other.shapes for role, other in self._frozen.items()}
        self._replicated = sharding(network.mesh, (), ())
        self._by_tokens: dict[int, Program] = {}
        for tokens in sorted(shape.sizes, key=lambda size: (size > shape.tokens, abs(size - shape.tokens))):
            batch = network.abstract_microbatch(shape, tokens)
            described = {each: self._abstract_input(each, (shape.shards, tokens)) for each in inputs}
            label = name if tokens == shape.tokens else f"{tokens}-token {name}"
            self._by_tokens[tokens] = self._make_program(label, (batch, described))
            self._by_tokens[tokens].overlaps_collectives = True
        self.program = self._by_tokens[shape.tokens]
        self.programs = list(self._by_tokens.values())

    @abc.abstractmethod
    def _make_program(self, name: str, described: tuple[Microbatch, Any]) -> Program: ...

    def _apply(self, weights: Weights, frozen: dict[str, Weights], batch: Microbatch, inputs: PerTarget) -> PerTarget:
        models = {role: network.bind(frozen[role]) for role, network in self._frozen.items()}
        model = self.network.bind(weights)
        inputs = dict(inputs)
        record = RoutingRecord(inputs.pop(REPLAYED, None))
        model.routing = record
        outputs = self._fn(model, batch, **inputs, **models)
        if not (record.statistics and isinstance(self, GradientPass)):
            return outputs
        loads, mismatch, imbalance = record.statistics
        if record.replayed is not None:
            outputs["routing_mismatch"] = mismatch.mean(0)
        if self._balance_coef:
            outputs["loss"] += self._balance_coef * inputs["weight"] * imbalance.mean(0)
        return outputs | {_LOADS: loads}

    def _abstract_input(self, name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        a = self.network.architecture
        mesh = self.network.mesh
        if name == REPLAYED:
            return abstract_array(mesh, (*shape, *a.routing_shape), jnp.int16, ("batch",))
        return abstract_array(mesh, shape, jnp.float32, ("batch",))

    @allocating_for("passes")
    def _run(self, packed: Packed, inputs: dict[str, Any], call: Callable[..., PerTarget]) -> Outputs:
        flat: Outputs = {}
        assert all(network.suited(packed.shape) == packed.shape for network in (self.network, *self._frozen.values()))
        self._meter.filled += packed.token_count
        self._meter.slots += packed.slot_count
        frozen = {role: inputs.pop(role) for role in self._frozen}
        for network in self._frozen.values():
            self._meter.flops += network.forward_flops(packed.spans, packed.target_count)

        def collect(microbatch: PlacedMicrobatch, outputs: PerTarget) -> None:
            found = jax.device_get(outputs)
            if _LOADS in found:
                flat[_LOADS] = flat.get(_LOADS, 0) + found.pop(_LOADS)
            for name, values in found.items():
                if name not in flat:
                    flat[name] = np.zeros((packed.flat_size, *values.shape[2:]), np.float32)
                microbatch.put(values, flat[name])

        # One microbatch is queued behind the running one: the devices never wait, and memory stays bounded.
        running = []
        for microbatch in packed.microbatches:
            taken = {name: microbatch.take(values) for name, values in inputs.items()}
            program = self._by_tokens[microbatch.batch.size]
            outputs = call(program, frozen, microbatch.batch, taken)
            running.append((microbatch, outputs))
            if len(running) > 1:
                collect(*running.pop(0))
        for last in running:
            collect(*last)
        return flat


class ForwardPass(_Pass):
    def _make_program(self, name: str, described: tuple[Microbatch, Any]) -> Program:
        inputs = (self.network.shapes, self._frozen_shapes, *described)
        return Program(name, self._apply, inputs, self._replicated, transient=described)

    def __call__(self, weights: Weights, packed: Packed, **inputs: Any) -> Outputs:
        """Each input is a flat array, or one value for all. Outputs are 0 for a sequence that was not packed."""
        self._meter.flops += self.network.forward_flops(packed.spans, packed.target_count)
        return self._run(packed, inputs, lambda program, *rest: program(weights, *rest))


class GradientPass(_Pass):
    """Also adds the gradient of the sum of the output "loss" to an accumulator.

    The experts' balance loss joins that output, with each target's share given by the input "weight".
    """

    def _make_program(self, name: str, described: tuple[Microbatch, Any]) -> Program:
        network = self.network

        def accumulate(
            total: Weights, weights: Weights, frozen: dict[str, Weights], batch: Microbatch, inputs: PerTarget
        ) -> tuple[Weights, PerTarget]:
            def loss(trainable: Weights) -> tuple[jax.Array, PerTarget]:
                outputs = self._apply(weights | trainable, frozen, batch, inputs)
                return outputs["loss"].sum(where=batch.target_mask), outputs

            # Gradients are added in place as they are made, so that no second float32 copy of them exists.
            _, pull_back, outputs = jax.vjp(loss, {name: weights[name] for name in total}, has_aux=True)
            sums = {name: jax.new_ref(array) for name, array in total.items()}
            pull_back.with_refs(sums)(jnp.ones(()))  # type: ignore[attr-defined]
            return {name: jax.ref.freeze(ref) for name, ref in sums.items()}, outputs

        inputs = (network.trainable, network.shapes, self._frozen_shapes, *described)
        outputs = (shardings_of(network.trainable), self._replicated)
        return Program(name, accumulate, inputs, outputs, (0,), (network.trainable, described))

    def __call__(self, weights: Weights, gradients: Weights, packed: Packed, **inputs: Any) -> Outputs:
        """Updates the dictionary `gradients` in place: its arrays are donated."""
        passes = 2 if self.network.adapters else 3  # Frozen weights need no gradient of their own.
        self._meter.flops += passes * self.network.forward_flops(packed.spans, packed.target_count)

        def call(program: Program, *rest: Any) -> PerTarget:
            total, outputs = program(gradients, weights, *rest)
            gradients.update(total)
            return outputs

        return self._run(packed, inputs, call)


def load_imbalance(found: Outputs) -> float | None:
    """Of a gradient pass: the busiest expert's load over the mean load, averaged over the layers."""
    loads = found.get(_LOADS)
    return None if loads is None else float((loads.max(1) / loads.mean(1)).mean())

"""A mixture of experts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from jaxrlhf.kernels.grouped.choice import tiling_for
from jaxrlhf.kernels.grouped.groups import ExpertStack
from jaxrlhf.kernels.products import contract
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.feedforward.dense import MLP
from jaxrlhf.models.feedforward.routed import ExpertWeights, LowRank, Routed, routed_mlps
from jaxrlhf.models.feedforward.router import Choice, Router
from jaxrlhf.models.layers import Depth, Linear, Matrices, Norm
from jaxrlhf.runtime.mesh import sharding


class InStack(NamedTuple):
    """A layer's place in its stack, during a pass's scan."""

    mixtures: "Mixture"  # Of all layers of this kind.
    layer: jax.Array


class Mixture(nnx.Module):
    def __init__(self, stack: Depth, architecture: Architecture) -> None:
        spec = architecture.experts
        assert spec
        self.spec = spec
        self.activation = architecture.activation
        hidden = architecture.hidden_size
        self.router = Router(stack, architecture)
        self.norm = Norm(stack, hidden, architecture) if spec.beside_mlp else None
        up = (spec.count, 2, spec.size, hidden)
        down = (spec.count, hidden, spec.size)
        self.up = Matrices(stack, up, ("experts", None, "mlp", "expert_hidden"), bias=spec.bias)  # Gate, then up.
        self.down = Matrices(stack, down, ("experts", "expert_hidden", "mlp"), bias=spec.bias)
        self.shared = MLP(stack, spec.shared_size, architecture) if spec.shared_size else None
        self.shared_gate = Linear(stack, 1, hidden, (None, "hidden")) if spec.shared_gate else None

    def __call__(
        self, x: jax.Array, used: jax.Array, replayed: jax.Array | None, place: InStack | None, compute: Compute
    ) -> tuple[jax.Array, Choice]:
        """Only the `used` slots go through experts. The sampler gives no `place`."""
        choice = self.router(x, replayed)
        if self.norm is not None:
            x = self.norm(x)
        with jax.named_scope("experts"):
            y = self._routed(x, choice.weights, jnp.where(used[..., None], choice.experts, -1), place, compute)
        if self.down.bias is not None:
            shares = (jax.nn.one_hot(choice.experts, self.spec.count) * choice.weights[..., None]).sum(-2)
            y += contract("ste,eh->sth", shares.astype(x.dtype), self.down.bias[...])
        if self.shared is not None:
            shared = self.shared(x)
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x))
            y += shared * gate
        return y, choice

    def _routed(
        self, x: jax.Array, gates: jax.Array, chosen: jax.Array, place: InStack | None, compute: Compute
    ) -> jax.Array:
        """Devices along `expert` see each other's tokens, run their own experts, and send each its sums back."""
        mesh = compute.mesh
        up = self.up.expanded(x.dtype)
        bias = self.up.bias
        weights = ExpertWeights(up, self.down.expanded(x.dtype), None if bias is None else bias[...])
        split = sharding(mesh, up.shape, ("experts", None, "mlp")).spec
        weight_specs = ExpertWeights(split, split, split)
        if self.up.lora_scale:
            up_lora, down_lora = (LowRank(each.lora_a[...], each.lora_b[...]) for each in (self.up, self.down))
            weights = weights._replace(up_lora=up_lora, down_lora=down_lora)
            by_expert = PartitionSpec(split[0])  # For the factors without the axis that `tensor` splits.
            weight_specs = weight_specs._replace(up_lora=LowRank(by_expert, split), down_lora=LowRank(split, by_expert))
        splits_experts = split[0] and mesh.shape["expert"] > 1
        splits_size = split[2] and mesh.shape["tensor"] > 1
        by_token = sharding(mesh, x.shape, ("batch", "tokens")).spec
        # Experts that must be gathered or expanded are a new array in any case.
        is_in_place = mesh.shape["fsdp"] == mesh.shape["sequence"] == 1 and not self.up.quantized
        whole: tuple[jax.Array, jax.Array] | None = None
        layer: jax.Array | None = None
        if place is not None and is_in_place:
            whole = (place.mixtures.up.weight[...], place.mixtures.down.weight[...])
            layer = place.layer
        elif place is not None:
            layer = jnp.zeros((), int)

        def on_device(weights: ExpertWeights, whole: Any, layer: Any, *per_token: jax.Array) -> jax.Array:
            if splits_experts:
                per_token = jax.lax.all_gather(per_token, "expert", tiled=True)
            tokens, gates, chosen = (array.reshape(-1, array.shape[-1]) for array in per_token)
            own = len(weights.up)
            first_expert = own * jax.lax.axis_index("expert") if splits_experts else 0
            chosen -= first_expert
            weights = _with_halves_joined(weights)
            up_and_down = (weights.up, weights.down)
            stacks = (
                ExpertStack(jax.lax.stop_gradient(stack).reshape(-1, *matrices.shape), layer)
                for stack, matrices in zip(whole or up_and_down, up_and_down, strict=True)
            )
            load = chosen.size / self.spec.count
            tiling = tiling_for(compute.experts, load, own, compute.platform, is_sampler=place is None)
            routed = Routed(self.spec, self.activation, tiling, self.up.lora_scale)
            y = routed_mlps(routed, tokens, gates, chosen, weights, *stacks)
            y = y.reshape(per_token[0].shape)
            if splits_experts:
                y = jax.lax.psum_scatter(y, "expert", tiled=True)
            return jax.lax.psum(y, "tensor") if splits_size else y

        specs = (weight_specs, PartitionSpec(None, *split), PartitionSpec(), *[by_token] * 3)
        on_all = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=by_token, check_vma=False)
        weights = jax.tree.map(lambda weight: weight * 1, weights)  # JAX 0.12 cannot add their gradient in place here.
        return on_all(weights, jax.lax.stop_gradient(whole), layer, x, gates, chosen)


def _with_halves_joined(weights: ExpertWeights) -> ExpertWeights:
    """An expert's gate and its other half are held apart, so that devices split both alike."""

    def joined(array: jax.Array) -> jax.Array:
        return jax.lax.collapse(array, 1, 3)

    bias = None if weights.up_bias is None else joined(weights.up_bias)
    lora = None if weights.up_lora is None else weights.up_lora._replace(b=joined(weights.up_lora.b))
    return weights._replace(up=joined(weights.up), up_bias=bias, up_lora=lora)

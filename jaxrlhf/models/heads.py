"""Heads that turn hidden states into scores. They compute in float32: bfloat16 would round scores to two digits."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS, Linear, Norm

HeadKind = Literal["language", "linear", "mlp", "none"]


@dataclass(frozen=True)
class Head:
    """What a network ends in: next-token logits, scores from a linear layer or a gated MLP, or its hidden states."""

    kind: HeadKind
    outputs: int = 1
    bias: bool = False

    @classmethod
    def to_train(cls, kind: HeadKind, architecture: Architecture) -> "Head":
        """In Transformers, only an encoder's classifier has a bias."""
        return cls(kind, bias=kind == "linear" and architecture.encoder)


class ScoreHead(nnx.Module):
    def __init__(self, architecture: Architecture, head: Head) -> None:
        size = architecture.hidden_size

        def square(bias: bool = False) -> Linear:
            return Linear((), size, size, (None, "hidden"), bias=bias)

        pooling = architecture.pooler
        self.pooling = pooling
        self.pooler = square(pooling.bias) if pooling else None
        self.norm = Norm((), size, architecture) if pooling and pooling.normed else None
        self.gate = square() if head.kind == "mlp" else None
        self.up = square() if head.kind == "mlp" else None
        self.score = Linear((), head.outputs, size, (None, None), bias=head.bias)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        x = hidden.astype(jnp.float32)
        if self.pooling and self.pooler is not None:
            x = ACTIVATIONS[self.pooling.activation](self.pooler(x))
        if self.norm is not None:
            x = self.norm(x)
        if self.gate is not None and self.up is not None:
            x = jax.nn.silu(self.gate(x)) * self.up(x)
        return self.score(x)

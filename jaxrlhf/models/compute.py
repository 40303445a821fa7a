"""Where and how a network runs."""

from dataclasses import dataclass
from typing import Any, Literal

from jax.sharding import Mesh

from jaxrlhf.kernels.attention.choice import AttentionUse
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.kernels.proofs import PLAIN
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.runtime.platform import Platform


@dataclass(frozen=True)
class Compute:
    mesh: Mesh
    platform: Platform
    dtype: Any
    remat: bool | Literal["offload"] = False
    attention: str = PLAIN  # This and `experts` are names of kernels.
    experts: str = PLAIN


def pattern_of(architecture: Architecture, sliding: bool) -> Pattern:
    a = architecture
    key_group = a.selection.group if a.selection else None
    return Pattern(not a.encoder, a.window if sliding else None, a.attention_softcap, key_group)


def attention_uses(a: Architecture) -> set[AttentionUse]:
    """What the layers ask of the attention kernel. Relative positions do not use it."""
    return {
        AttentionUse(pattern_of(x, n in a.sliding_layers), x.num_heads // x.num_kv_heads, x.kernel_head_dim, x.sinks)
        for n, x in enumerate(a.layers)
        if not (x.delta or a.relative_positions)
    }


def expert_shapes(a: Architecture, mesh: Mesh) -> set[tuple[int, int]]:
    """The outputs and inputs of the experts' two matrices, on one device."""
    tensor = mesh.shape["tensor"]
    shapes: set[tuple[int, int]] = set()
    for size in {layer.experts.size for layer in a.layers if layer.experts}:
        own = size if size % tensor else size // tensor
        shapes |= {(2 * own, a.hidden_size), (a.hidden_size, own)}
    return shapes

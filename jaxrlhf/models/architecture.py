"""The switches that tell one model family from another."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, with any scaling already applied."""

    frequencies: tuple[float, ...]  # Radians a position, for each pair of a head's features.
    gain: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: str
    rope: Rope | None  # None: learned positions.

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    gated_mlp: bool = True
    fused_gate: bool = False  # The gate is the first half of `up`.
    qkv: Literal["separate", "fused", "grouped"] = "separate"  # Grouped: each key head's queries, key and value.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False  # Norms after attention and after the MLP too.
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Multiplies what each sublayer adds.
    logit_scale: float = 1.0
    attention_scale: float | None = None  # None: head_dim ** -0.5.
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    window: int | None = None
    sliding_layers: tuple[int, ...] = ()  # The layers that see only `window` tokens.
    sliding_rope: Rope | None = None  # Their positions, where those differ.

    encoder: bool = False
    position_offset: int = 0
    token_types: int = 0
    pooler_activation: str = "tanh"

    def first_layers(self, count: int) -> "Architecture":
        return replace(self, num_layers=count, sliding_layers=tuple(i for i in self.sliding_layers if i < count))

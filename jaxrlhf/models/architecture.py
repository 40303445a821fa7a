"""The switches that tell one model family from another."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

# The last two are for experts beside an MLP: each one's output is normed before their sum is.
NormPlace = Literal["attention", "attention_output", "mlp", "mlp_output", "dense_output", "experts_output"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, with any scaling already applied."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of features. Later features are not rotated.
    gain: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of gated MLPs, of which a router chooses a few for each token."""

    count: int
    active: int
    size: int
    normalized: bool = True  # The chosen experts' weights sum to 1.
    scale: float = 1.0
    sigmoid: bool = False  # In place of a softmax. A stored bias then affects the choice, but not the weights.
    groups: tuple[int, int] = (1, 1)  # (k, n): the choice is within the best k of n groups of experts.
    bias: bool = False  # In the router and in the experts.
    clamped: tuple[float, float] | None = None  # gpt-oss's gating: the sigmoid's slope, and the limit.
    shared_size: int = 0  # Of an MLP that every token goes through.
    shared_gate: bool = False
    # Gemma 4's: the layer keeps its MLP, the experts have norms of their own, and the router has two learnt scales.
    beside_mlp: bool = False


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """A recurrent mixer (Yang et al., 2025)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # The tokens that its convolution spans.
    gate_activation: str = "silu"
    fused: bool = False  # Two projections make its inputs, each in a group for every key head.

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Attention whose keys and values are made from one vector of `rank` features (DeepSeek-AI, 2024)."""

    rank: int
    query_rank: int | None  # None: the queries come straight from the hidden state.
    rotary_dim: int  # Of `head_dim`.
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A token attends to the groups of consecutive keys that an indexer scores highest, and to its unfinished group."""

    group: int  # In tokens.
    kept: int  # In groups.
    heads: int  # Of the indexer's queries. They share one key.
    head_dim: int


@dataclass(frozen=True)
class RelativePositions:
    """DeBERTa's embeddings of distances: `span` on either side, the outer half logarithmic up to `reach` if given."""

    span: int
    reach: int | None
    normed: bool


@dataclass(frozen=True)
class Pooler:
    """What an encoder's classifier has before its last layer."""

    activation: str = "tanh"
    bias: bool = True
    normed: bool = False
    mean: bool = False  # Of all tokens, in place of the first.


class Stack(NamedTuple):
    """Layers of one kind. Each of their weights is one array."""

    architecture: "Architecture"
    layers: tuple[int, ...]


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
    rope: Rope | None

    # Before and after the layers
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    position_offset: int = 0
    token_types: int = 0
    embedding_norm: bool = False
    layer_embeddings: tuple[int, int] | None = None  # Rows and width of an embedding that each layer has for itself.
    final_norm: bool = True
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    logit_bias: bool = False
    pooler: Pooler | None = None  # Only an encoder has one.

    # A layer's norms and sums
    norm: Literal["rms", "rms_plus_one", "layer", "layer_without_bias"] = "rms"
    norms: tuple[NormPlace, ...] = ("attention", "mlp")
    # "parallel": both sublayers read the layer's input. "normed": the norms come after the sums, as in BERT.
    residual: Literal["sequential", "parallel", "normed"] = "sequential"
    residual_scale: float = 1.0  # Multiplies what each sublayer adds.
    streams: tuple[int, int] | None = None  # The number of residual streams, and the rank of their gates.
    layer_gain: bool = False  # A stored constant multiplies the layer's output.

    # The mixer
    delta: GatedDelta | None = None  # In place of attention.
    latent: Latent | None = None
    # "grouped": each key head's queries, key and value. "quarters": four times queries, values and keys.
    qkv: Literal["separate", "fused", "grouped", "quarters"] = "separate"
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "all_heads"] | None = None
    value_norm: bool = False  # It has no weight.
    keys_as_values: bool = False
    reuses_keys: bool = False  # It takes the keys and values of the last layer with the same window that has its own.
    output_gate: bool = False  # A gate on the heads' outputs, which the query projection also makes.
    sinks: bool = False  # Each head has one more score in its softmax, with no value.
    interleaved_rope: bool = False  # It rotates neighbouring features as a pair, and not one from each half.
    relative_positions: RelativePositions | None = None
    attention_scale: float | None = None  # None: head_dim ** -0.5.
    query_growth: tuple[float, int] | None = None  # b and n, for a factor of 1 + b log(1 + position // n).
    attention_softcap: float | None = None
    selection: Selection | None = None
    window: int | None = None
    sliding_layers: tuple[int, ...] = ()  # The layers that see only `window` tokens.
    sliding_rope: Rope | None = None  # Their positions, where those differ.

    # The feed-forward
    experts: Experts | None = None  # In place of the MLP.
    gated_mlp: bool = True
    fused_gate: bool = False  # The gate is the first half of `up`.
    mlp_bias: bool = False

    variants: tuple[tuple[tuple[int, ...], tuple[tuple[str, Any], ...]], ...] = ()  # See `varied`.

    def varied(self, layers: Iterable[int], **switches: Any) -> "Architecture":
        """A copy in which these layers have other switches."""
        return replace(self, variants=(*self.variants, (tuple(layers), tuple(switches.items()))))

    def first_layers(self, count: int) -> "Architecture":
        return replace(self, num_layers=count, sliding_layers=tuple(i for i in self.sliding_layers if i < count))

    @property
    def encoder(self) -> bool:
        return self.pooler is not None

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer has a state. An indexer has one too: the keys of its unfinished group."""
        return any(layer.delta or layer.selection for layer in self.layers)

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.streams[0] if self.streams else 1)

    def selection_among(self, tokens: int) -> Selection | None:
        """The selection of one kind of layer, or None if it would keep all of this many tokens."""
        spec = self.selection
        return spec if spec and tokens // spec.group > spec.kept else None

    @property
    def expert_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if layer.experts]

    @property
    def routing_shape(self) -> tuple[int, int]:
        """The shape of one token's choices: the layers with experts, and the active experts in each."""
        actives = [layer.experts.active for layer in self.layers if layer.experts]
        return len(actives), max(actives, default=0)

    @property
    def has_mlp(self) -> bool:
        return not self.experts or self.experts.beside_mlp

    @property
    def active_mlp_size(self) -> int:
        """Of one kind of layer: the width that a token goes through."""
        routed = self.experts.active * self.experts.size + self.experts.shared_size if self.experts else 0
        return routed + (self.mlp_size if self.has_mlp else 0)

    @property
    def kernel_head_dim(self) -> int:
        """Of one kind of layer: the width of its queries, keys and values in a pass."""
        return max(self.head_dim, self.latent.value_dim) if self.latent else self.head_dim

    @property
    def cached_heads(self) -> tuple[int, int]:
        """Of one kind of layer: the keys that a cache holds for a token, and the width of each."""
        return (1, self.latent.rank + self.latent.rotary_dim) if self.latent else (self.num_kv_heads, self.head_dim)

    def cached_features(self, devices: int = 1) -> int:
        """The features cached for a token in all layers, on each device that splits the heads."""
        heads = [layer.cached_heads for layer in self.layers if not (layer.delta or layer.reuses_keys)]
        arrays = 1 if self.latent else 2  # A latent is key and value in one.
        return arrays * sum(max(count // devices, 1) * width for count, width in heads)

    @functools.cached_property
    def layers(self) -> tuple["Architecture", ...]:
        """Each layer's own switches."""

        def own(number: int) -> dict[str, Any]:
            switches: dict[str, Any] = {}
            for layers, changes in self.variants:
                if number in layers:
                    switches.update(changes)
            return switches

        return tuple(replace(self, variants=(), **own(number)) for number in range(self.num_layers))

    @functools.cached_property
    def stacks(self) -> dict[str, Stack]:
        """Named "layers", "layers_1" and so on, in the order in which the kinds occur. Checkpoints store the names."""
        kinds: dict[Architecture, list[int]] = {}
        for number, layer in enumerate(self.layers):
            kinds.setdefault(layer, []).append(number)
        names = ["layers", *(f"layers_{index}" for index in range(1, len(kinds)))]
        return {name: Stack(kind, tuple(layers)) for name, (kind, layers) in zip(names, kinds.items(), strict=True)}

    def stack_of(self, layer: int) -> tuple[str, int]:
        """Its stack's name, and its place there."""
        return next((name, stack.layers.index(layer)) for name, stack in self.stacks.items() if layer in stack.layers)

    def key_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to."""
        alike = (i for i in range(layer + 1) if (i in self.sliding_layers) == (layer in self.sliding_layers))
        return max(i for i in alike if not self.layers[i].reuses_keys)

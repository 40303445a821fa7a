"""Llama, and the families that differ from it in a few switches."""

from typing import Any

from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture

HEADS = {"unembedding": "lm_head", "head.score": "score"}
LLAMA = {"embedding": "{base}.embed_tokens", "norm": "{base}.norm", **HEADS} | in_layers(
    "layers",
    {
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)
FUSED_GATE = in_layers("layers", {"mlp.up": "mlp.gate_up_proj"})
OUTPUT_NORMS = in_layers(
    "layers", {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
)
ALL_NORMS = ("attention", "attention_output", "mlp", "mlp_output")


def llama_like(s: Settings, **switches: Any) -> Architecture:
    """The architecture from the settings that most families name as Llama does. `switches` override those."""
    head_dim = s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]
    rope = s["rope_parameters"]
    positions = s["max_position_embeddings"]
    usual = {
        "vocab_size": s["vocab_size"],
        "hidden_size": s["hidden_size"],
        "mlp_size": s["intermediate_size"],
        "num_layers": s["num_hidden_layers"],
        "num_heads": s["num_attention_heads"],
        "num_kv_heads": s["num_key_value_heads"] or s["num_attention_heads"],
        "head_dim": head_dim,
        "max_positions": positions,
        "norm_eps": s["rms_norm_eps"],
        "activation": s["hidden_act"],
        "tied_embeddings": s["tie_word_embeddings"],
    }
    if "sliding_attention" in rope:
        usual["sliding_rope"] = read_rope(rope["sliding_attention"], head_dim)
        rope = rope["full_attention"]
    if "rope" not in switches:
        usual["rope"] = read_rope(rope, head_dim, partial=s.declares("partial_rotary_factor"), positions=positions)
    if rope["rope_type"] == "longrope":  # Past these, it changes the frequencies of the whole sequence at once.
        usual["max_positions"] = rope["original_max_position_embeddings"]
    return Architecture(**usual | switches)


def biases(s: Settings) -> dict[str, Any]:
    return {"qkv_bias": s["attention_bias"], "output_bias": s["attention_bias"]}


def windows(s: Settings) -> dict[str, Any]:
    """The window and the layers that have it: by `layer_types`, or else all if there is a `sliding_window`."""
    window = s["sliding_window"]
    default_kind = "sliding_attention" if window else "full_attention"
    kinds = s["layer_types"] or [default_kind] * s["num_hidden_layers"]
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported("layer_types", kinds)
    return {"window": window, "sliding_layers": layers_of_type(kinds, "sliding_attention")}


def layers_of_type(kinds: list[Any], wanted: Any) -> tuple[int, ...]:
    return tuple(index for index, kind in enumerate(kinds) if kind == wanted)


def _llama(s: Settings) -> Architecture:
    return llama_like(s, mlp_bias=s["mlp_bias"], **biases(s))


def _internlm2(s: Settings) -> Architecture:
    bias = s["bias"] is not False
    return llama_like(s, qkv="grouped", qkv_bias=bias, output_bias=bias)


def _phi3(s: Settings) -> Architecture:
    s.ignore("original_max_position_embeddings")  # It is among the RoPE parameters too.
    s.ignore("full_attn_mod", "interpolate_factor")
    return llama_like(s, qkv="fused", fused_gate=True, **windows(s))


def _olmo3(s: Settings) -> Architecture:
    return llama_like(s, qk_norm="all_heads", norms=("attention_output", "mlp_output"), **biases(s), **windows(s))


def _smollm3(s: Settings) -> Architecture:
    s.ignore("no_rope_layer_interval")
    whole = llama_like(s, mlp_bias=s["mlp_bias"], **biases(s), **windows(s))
    return whole.varied(layers_of_type(s["no_rope_layers"], 0), rope=None)


_INTERNLM2 = {**LLAMA, "embedding": "{base}.tok_embeddings", "unembedding": "output"} | in_layers(
    "layers",
    {
        "attention_norm": "attention_norm",
        "attention.qkv": "attention.wqkv",
        "attention.output": "attention.wo",
        "mlp_norm": "ffn_norm",
        "mlp.gate": "feed_forward.w1",
        "mlp.up": "feed_forward.w3",
        "mlp.down": "feed_forward.w2",
    },
)
_PHI3 = LLAMA | FUSED_GATE | in_layers("layers", {"attention.qkv": "self_attn.qkv_proj"})

FAMILIES = {
    "llama": Family("Llama", _llama, LLAMA),
    "internlm2": Family("InternLM2", _internlm2, _INTERNLM2, config_type="llama"),
    "phi3": Family("Phi3", _phi3, _PHI3, declares=("partial_rotary_factor",)),
    "olmo3": Family("Olmo3", _olmo3, LLAMA | OUTPUT_NORMS),
    "smollm3": Family("SmolLM3", _smollm3, LLAMA),
}

"""GLM-4, its mixtures of experts, and ChatGLM from version 2 on."""

from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families.deepseek import EXPERT_MODULES, grouped_experts, predicts_further_tokens
from jaxrlhf.hf.families.experts import FUSED, either, one_by_one
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import ALL_NORMS, FUSED_GATE, LLAMA, llama_like
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture

_PARTIAL = ("partial_rotary_factor",)
_CHATGLM2_32K = 16  # Its `rope_ratio`, by which it divides the positions. Later models multiply theta by theirs.


def _glm(s: Settings, **switches: Any) -> Architecture:
    return llama_like(s, qkv_bias=s["attention_bias"], interleaved_rope=True, fused_gate=True, **switches)


def _glm4(s: Settings) -> Architecture:
    return _glm(s, norms=ALL_NORMS)


def _glm4_moe(s: Settings) -> Architecture:
    whole = llama_like(s, qkv_bias=s["attention_bias"], qk_norm="head" if s["use_qk_norm"] else None)
    return whole.varied(range(s["first_k_dense_replace"], whole.num_layers), experts=grouped_experts(s))


def _chatglm(s: Settings) -> Architecture:
    if s["position_encoding_2d"] is not None:
        raise UserError("the first ChatGLM, whose prompts attend both ways, is not supported. ChatGLM2 and later are.")
    if s["rope_ratio"] == _CHATGLM2_32K:
        raise unsupported("rope_ratio", _CHATGLM2_32K)
    s.ignore("original_rope", "apply_query_key_layer_scaling", "attention_softmax_in_fp32", "bias_dropout_fusion")
    s.ignore("fp32_residual_connection", "vocab_size", "num_hidden_layers", "prefix_projection", "tie_word_embeddings")
    bias = s["add_bias_linear"]
    is_grouped = s["multi_query_attention"]
    groups = s["multi_query_group_num"]
    heads = s["num_attention_heads"]
    return Architecture(
        vocab_size=s["padded_vocab_size"],
        hidden_size=s["hidden_size"],
        mlp_size=s["ffn_hidden_size"],
        num_layers=s["num_layers"],
        num_heads=heads,
        num_kv_heads=groups if is_grouped else heads,
        head_dim=s["kv_channels"],
        max_positions=s["seq_length"],
        norm_eps=s["layernorm_epsilon"],
        activation="silu",
        rope=read_rope({"rope_type": "default", "rope_theta": 10_000 * s["rope_ratio"]}, s["kv_channels"] // 2),
        interleaved_rope=True,
        qkv="fused" if is_grouped else "grouped",
        qkv_bias=bias or s["add_qkv_bias"],
        output_bias=bias,
        mlp_bias=bias,
        fused_gate=True,
    )


_CHATGLM_DEFAULTS = {
    **dict.fromkeys(("add_bias_linear", "add_qkv_bias", "multi_query_attention"), False),
    "num_layers": 28,
    "padded_vocab_size": 65024,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "kv_channels": 128,
    "num_attention_heads": 32,
    "multi_query_group_num": 1,
    "seq_length": 2048,
    "layernorm_epsilon": 1e-5,
    "rope_ratio": 1,
    "rmsnorm": True,
    "post_layer_norm": True,
    "apply_residual_connection_post_layernorm": False,
    "quantization_bit": 0,
    "pre_seq_len": None,
}
_CHATGLM = {
    "embedding": "{base}.embedding.word_embeddings",
    "norm": "{base}.encoder.final_layernorm",
    "unembedding": "transformer.output_layer",
    "head.score": "score",
} | in_layers(
    "encoder.layers",
    {
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attention.query_key_value",
        "attention.output": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
)
_GLM4 = in_layers(
    "layers", {"attention_output_norm": "post_self_attn_layernorm", "mlp_output_norm": "post_mlp_layernorm"}
)

FAMILIES = {
    "glm": Family("Glm", _glm, LLAMA | FUSED_GATE, declares=_PARTIAL),
    "glm4": Family("Glm4", _glm4, LLAMA | FUSED_GATE | _GLM4, declares=_PARTIAL),
    "glm4_moe": Family(
        "Glm4Moe",
        _glm4_moe,
        LLAMA | EXPERT_MODULES,
        tensors=either(one_by_one(), FUSED),
        carries=predicts_further_tokens,
        declares=_PARTIAL,
    ),
    "chatglm": Family(
        "ChatGLM",
        _chatglm,
        _CHATGLM,
        base="transformer",
        layers_setting="num_layers",
        vocab_setting="padded_vocab_size",
        language_class="ChatGLMModel",
        config_type=_CHATGLM_DEFAULTS,
    ),
}

"""Qwen 2, 3, 3-Next, 3.5 and 4."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxrlhf.hf.families.experts import FUSED, ROUTER, either, one_by_one, shared_expert
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import LLAMA, biases, layers_of_type, llama_like, windows
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Experts, GatedDelta, Selection


def _qwen2(s: Settings) -> Architecture:
    return llama_like(s, qkv_bias=True, **windows(s))


def _qwen3(s: Settings) -> Architecture:
    return llama_like(s, qk_norm="head", **biases(s), **windows(s))


def _experts(s: Settings, **switches: Any) -> Experts:
    return Experts(count=s["num_experts"], active=s["num_experts_per_tok"], size=s["moe_intermediate_size"], **switches)


def _with_sparse_layers(s: Settings, whole: Architecture, **switches: Any) -> Architecture:
    every = s["decoder_sparse_step"]
    dense = s["mlp_only_layers"]
    sparse = [layer for layer in range(every - 1, whole.num_layers, every) if s["num_experts"] and layer not in dense]
    return whole.varied(sparse, experts=_experts(s, normalized=s["norm_topk_prob"], **switches))


def _qwen3_moe(s: Settings) -> Architecture:
    return _with_sparse_layers(s, _qwen3(s))


def _qwen3_5(s: Settings, *, fused: bool = False, gate_activation: str = "silu", **switches: Any) -> Architecture:
    attention_kind = "indexed_attention" if "streams" in switches else "full_attention"
    if set(s["layer_types"]) - {attention_kind, "linear_attention"}:
        raise unsupported("layer_types", s["layer_types"])
    s.ignore("mtp_*", "full_attention_interval", "attn_output_gate", "mlp_only_layers", "mamba_ssm_dtype")
    # In text, the three positions of a multimodal RoPE are equal.
    parameters = {name: value for name, value in s["rope_parameters"].items() if not name.startswith("mrope_")}
    rope = read_rope(parameters, s["head_dim"], partial=True)
    delta = GatedDelta(
        key_heads=s["linear_num_key_heads"],
        value_heads=s["linear_num_value_heads"],
        key_dim=s["linear_key_head_dim"],
        value_dim=s["linear_value_head_dim"],
        kernel=s["linear_conv_kernel_dim"],
        gate_activation=gate_activation,
        fused=fused,
    )
    whole = llama_like(s, rope=rope, norm="rms_plus_one", qk_norm="head", output_gate=True, **biases(s), **switches)
    return whole.varied(layers_of_type(s["layer_types"], "linear_attention"), delta=delta)


def _qwen3_5_moe(s: Settings) -> Architecture:
    experts = _experts(s, shared_size=s["shared_expert_intermediate_size"], shared_gate=True)
    return _qwen3_5(s, experts=experts, mlp_size=0)


def _qwen3_next(s: Settings) -> Architecture:
    shared_size = s["shared_expert_intermediate_size"]
    return _with_sparse_layers(s, _qwen3_5(s, fused=True), shared_size=shared_size, shared_gate=True)


def _qwen4(s: Settings, **switches: Any) -> Architecture:
    """Transformers has checked that the sizes fit each other, and that the indexer has one key head."""
    streams = (s["hc_count"], s["hc_lowrank"])
    gate = s["output_gate_type"] or s["hidden_act"]
    whole = _qwen3_5(s, gate_activation=gate, streams=streams, norms=(), final_norm=False, **switches)
    group = s["indexer_compress_ratio"]
    kept = s["indexer_budget"] // group
    selection = Selection(group=group, kept=kept, heads=s["indexer_n_heads"], head_dim=s["indexer_head_dim"])
    return whole.varied(layers_of_type(s["layer_types"], "indexed_attention"), selection=selection)


def _qwen4_moe(s: Settings) -> Architecture:
    if s["ple_layer_ids"]:
        raise unsupported("ple_layer_ids", s["ple_layer_ids"])
    s.ignore("ple_*", "*ngram*", "seed", "number_of_conv_states")  # They describe those layers.
    s.ignore("num_mtp_layers", "mtp")
    shared_size = s["shared_expert_intermediate_size"]
    experts = _experts(s, normalized=s["norm_topk_prob"], shared_size=shared_size, shared_gate=True)
    return _qwen4(s, experts=experts, mlp_size=0)


def _stream_gates(ours: str, theirs: str) -> dict[str, str]:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{ours}.{part}": f"{theirs}.{name}" for part, name in parts.items()}


def _predicts_further_tokens(tensor: str, _: Architecture) -> bool:
    return tensor.startswith("mtp.")


def _mixture_of(dense: Family, name: str, read: Callable[[Settings], Architecture]) -> Family:
    """The dense family with routed and shared experts. `name` begins the names of its classes."""
    return dataclasses.replace(
        dense,
        class_prefix=f"{name}Text",
        read=read,
        modules={**dense.modules, **ROUTER, **_SHARED},
        tensors=either(FUSED, one_by_one()),
        language_class=f"{name}ForCausalLM",
    )


_DELTA = {
    "delta.qkv": "linear_attn.in_proj_qkv",
    "delta.gate": "linear_attn.in_proj_z",
    "delta.beta": "linear_attn.in_proj_b",
    "delta.step": "linear_attn.in_proj_a",
    "delta.qkv_gate": "linear_attn.in_proj_qkvz",
    "delta.beta_step": "linear_attn.in_proj_ba",
    "delta.convolution": "linear_attn.conv1d.weight",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.log_rate": "linear_attn.A_log",
    "delta.norm": "linear_attn.norm",
    "delta.output": "linear_attn.out_proj",
}
_QWEN3_5 = Family(
    "Qwen3_5Text",
    _qwen3_5,
    LLAMA | in_layers("layers", _DELTA),
    renames=((r"^model\.language_model\.", "{base}."),),
    carries=_predicts_further_tokens,
    language_class="Qwen3_5ForCausalLM",
    declares=("partial_rotary_factor",),
    older_rope=None,
)
_SHARED = shared_expert("shared_expert") | in_layers("layers", {"experts.shared_gate": "mlp.shared_expert_gate"})
_QWEN4_LAYER = {
    "indexer.projection": "self_attn.indexer.index_qk_proj",
    "indexer.query_norm": "self_attn.indexer.q_layernorm",
    "indexer.key_norm": "self_attn.indexer.k_layernorm",
    **_stream_gates("attention_gates", "attn_hyper_connection"),
    **_stream_gates("mlp_gates", "mlp_hyper_connection"),
}
_QWEN4 = dataclasses.replace(
    _QWEN3_5,
    class_prefix="Qwen4Text",
    read=_qwen4,
    modules={
        **_QWEN3_5.modules,
        **in_layers("layers", _QWEN4_LAYER),
        **_stream_gates("final_gates", "{base}.hyper_connection_mixer"),
    },
    language_class="Qwen4ForCausalLM",
    vllm_lora=False,
)

FAMILIES = {
    "qwen2": Family("Qwen2", _qwen2, LLAMA),
    "qwen3": Family("Qwen3", _qwen3, LLAMA),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe, LLAMA | ROUTER, tensors=either(one_by_one(), FUSED)),
    "qwen3_next": Family(
        "Qwen3Next",
        _qwen3_next,
        {**_QWEN3_5.modules, **ROUTER, **_SHARED},
        tensors=either(one_by_one(), FUSED),
        carries=_predicts_further_tokens,
        declares=("partial_rotary_factor",),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _mixture_of(_QWEN3_5, "Qwen3_5Moe", _qwen3_5_moe),
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _mixture_of(_QWEN4, "Qwen4Moe", _qwen4_moe),
}

"""GPT-2, GPT-NeoX, CodeGen, MOSS and gpt-oss."""

import dataclasses
from typing import Any

from jaxrlhf.hf.families.experts import IN_LAYER, adapter_forms
from jaxrlhf.hf.families.family import Family, Tensors, in_layers
from jaxrlhf.hf.families.llama import HEADS, LLAMA, biases, llama_like, windows
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Experts


def classic(s: Settings, hidden: str, heads: str, **switches: Any) -> Architecture:
    """What GPT-2 and the BERT families share: learned positions, LayerNorm, biases everywhere and a plain MLP."""
    usual: dict[str, Any] = {
        "vocab_size": s["vocab_size"],
        "hidden_size": s[hidden],
        "num_heads": s[heads],
        "num_kv_heads": s[heads],
        "head_dim": s[hidden] // s[heads],
        "rope": None,
        "learned_positions": True,
        "norm": "layer",
        "gated_mlp": False,
        "tied_embeddings": s["tie_word_embeddings"],
    }
    usual |= dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), True)
    return Architecture(**usual | switches)


def _gpt(s: Settings, **switches: Any) -> Architecture:
    sizes = {"mlp_size": s["n_inner"] or 4 * s["n_embd"], "num_layers": s["n_layer"], "max_positions": s["n_positions"]}
    eps = s["layer_norm_epsilon"]
    activation = s["activation_function"]
    return classic(s, "n_embd", "n_head", norm_eps=eps, activation=activation, **sizes, **switches)


def _gpt2(s: Settings) -> Architecture:
    s.ignore("reorder_and_upcast_attn")  # Our attention scores are always float32.
    return _gpt(s, qkv="fused")


def _codegen(s: Settings) -> Architecture:
    s.ignore("n_ctx", "scale_attn_weights", "summary_*", "tokenizer_class", "groupsize")
    if s["tie_word_embeddings"]:
        raise unsupported("tie_word_embeddings", True)
    if s["wbits"] not in (None, 32):  # MOSS's own quantisation.
        raise unsupported("wbits", s["wbits"])
    return _gpt(
        s,
        rope=read_rope({"rope_type": "default", "rope_theta": 10_000}, s["rotary_dim"]),
        interleaved_rope=True,
        learned_positions=False,
        qkv="quarters",
        qkv_bias=False,
        output_bias=False,
        residual="parallel",
        norms=("attention",),
        logit_bias=True,
    )


def _gpt_neox(s: Settings) -> Architecture:
    s.ignore("rotary_pct", "rotary_emb_base", "is_decoder")  # The first two are among the RoPE parameters.
    residual = "parallel" if s["use_parallel_residual"] else "sequential"
    switches = {"norm": "layer", "norm_eps": s["layer_norm_eps"], "gated_mlp": False, "mlp_bias": True}
    return llama_like(s, qkv="grouped", residual=residual, **switches, **biases(s))


def _gpt_oss(s: Settings) -> Architecture:
    s.ignore("experts_per_token", "initial_context_length")  # They repeat other settings.
    experts = Experts(
        count=s["num_local_experts"],
        active=s["num_experts_per_tok"],
        size=s["intermediate_size"],
        bias=True,
        clamped=(s["swiglu_alpha"] or 1.702, s["swiglu_limit"] or 7.0),
    )
    return llama_like(s, experts=experts, sinks=True, **biases(s), **windows(s))


_GPT = {"embedding": "{base}.wte", "position_embedding": "{base}.wpe", "norm": "{base}.ln_f", **HEADS}
_GPT2 = _GPT | in_layers(
    "h",
    {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
)
_CODEGEN_LAYERS = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.qkv_proj",
    "attention.output": "attn.out_proj",
    "mlp.up": "mlp.fc_in",
    "mlp.down": "mlp.fc_out",
}
_CODEGEN = Family(
    "CodeGen", _codegen, _GPT | in_layers("h", _CODEGEN_LAYERS), base="transformer", layers_setting="n_layer"
)
_NEOX = {**LLAMA, "embedding": "{base}.embed_in", "norm": "{base}.final_layer_norm", "unembedding": "embed_out"}
_NEOX |= in_layers(
    "layers",
    {
        "attention.qkv": "attention.query_key_value",
        "attention.output": "attention.dense",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
)
_OSS_EXPERTS = {  # [experts, inputs, outputs], with the gate in the even columns.
    "layers.experts.up.weight": (Tensors((f"{IN_LAYER}.mlp.experts.gate_up_proj",), (0, 3, 2, 1), joined=2),),
    "layers.experts.up.bias": (Tensors((f"{IN_LAYER}.mlp.experts.gate_up_proj_bias",), (0, 2, 1), joined=1),),
    "layers.experts.down.weight": (Tensors((f"{IN_LAYER}.mlp.experts.down_proj",), (0, 2, 1)),),
    "layers.experts.down.bias": (Tensors((f"{IN_LAYER}.mlp.experts.down_proj_bias",)),),
}

FAMILIES = {
    "gpt2": Family(
        "GPT2",
        _gpt2,
        _GPT2,
        base="transformer",
        transposed=True,
        layers_setting="n_layer",
        language_class="GPT2LMHeadModel",
        vllm_lora=False,
    ),
    "gpt_neox": Family(
        "GPTNeoX",
        _gpt_neox,
        _NEOX,
        renames=((r"^lm_head\.", "embed_out."),),
        base="gpt_neox",
        declares=("partial_rotary_factor",),
        older_rope={"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
        vllm_lora=False,
    ),
    "codegen": _CODEGEN,
    "moss": dataclasses.replace(_CODEGEN, class_prefix="Moss", config_type="codegen"),
    "gpt_oss": Family(
        "GptOss",
        _gpt_oss,
        LLAMA | in_layers("layers", {"attention.sinks": "self_attn.sinks", "experts.router": "mlp.router"}),
        tensors=_OSS_EXPERTS | adapter_forms("mlp.experts", interleaved=True),
        vllm_lora=False,  # vLLM's loader for it goes by names that LoRA changes.
    ),
}

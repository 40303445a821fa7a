"""Granite."""

from typing import Any

from jaxrlhf.hf.families.experts import fused
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import LLAMA, biases, llama_like
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Experts


def _granite(s: Settings, **switches: Any) -> Architecture:
    return llama_like(
        s,
        embedding_scale=s["embedding_multiplier"],
        attention_scale=s["attention_multiplier"],
        residual_scale=s["residual_multiplier"],
        logit_scale=1 / s["logits_scaling"],
        mlp_bias=bool(s["mlp_bias"]),
        **biases(s),
        **switches,
    )


def _granite_moe(s: Settings) -> Architecture:
    experts = Experts(count=s["num_local_experts"], active=s["num_experts_per_tok"], size=s["intermediate_size"])
    return _granite(s, experts=experts)


def _granite_hybrid(s: Settings) -> Architecture:
    """Only those that have neither Mamba layers nor experts."""
    if set(s["layer_types"]) - {"attention", "full_attention"}:
        raise unsupported("layer_types", sorted(set(s["layer_types"])))
    for name, wanted in (("num_local_experts", 0), ("position_embedding_type", "rope")):
        if s[name] != wanted:
            raise unsupported(name, s[name])
    s.ignore("mamba_*", "time_step_limit", "num_experts_per_tok", "init_method", "normalization_function")
    return _granite(s, fused_gate=True, mlp_size=s["shared_intermediate_size"])


FAMILIES = {
    "granite": Family("Granite", _granite, LLAMA),
    "granitemoe": Family(
        "GraniteMoe",
        _granite_moe,
        LLAMA | in_layers("layers", {"experts.router": "block_sparse_moe.router.layer"}),
        tensors=fused("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        renames=(
            (r"experts\.gate_up_proj$", "input_linear.weight"),
            (r"experts\.down_proj$", "output_linear.weight"),
            (r"router\.weight$", "router.layer.weight"),
        ),
        experts_module="block_sparse_moe.experts",
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybrid",
        _granite_hybrid,
        LLAMA | in_layers("layers", {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"}),
        declares=("position_embedding_type",),
        vllm_lora=False,  # With LoRA on, vLLM's loader for it cannot reload the base.
    ),
}

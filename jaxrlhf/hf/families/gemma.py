"""Gemma 2, 3 and 4."""

import dataclasses
import re
from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families.experts import fused
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import ALL_NORMS, LLAMA, OUTPUT_NORMS, biases, layers_of_type, llama_like, windows
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Experts


def _gemma(s: Settings, **switches: Any) -> Architecture:
    return llama_like(
        s,
        activation=s["hidden_activation"],
        norms=ALL_NORMS,
        embedding_scale=s["hidden_size"] ** 0.5,
        logit_softcap=s["final_logit_softcapping"],
        **biases(s),
        **windows(s),
        **switches,
    )


def _before_4(s: Settings, **switches: Any) -> Architecture:
    return _gemma(s, norm="rms_plus_one", attention_scale=s["query_pre_attn_scalar"] ** -0.5, **switches)


def _gemma2(s: Settings) -> Architecture:
    return _before_4(s, attention_softcap=s["attn_logit_softcapping"])


def _gemma3(s: Settings) -> Architecture:
    return _before_4(s, qk_norm="head")


def _gemma4(s: Settings) -> Architecture:
    if s["use_bidirectional_attention"] == "all":
        raise unsupported("use_bidirectional_attention", "all")
    s.ignore("global_head_dim", "num_global_key_value_heads")  # Transformers turns them into `per_layer_config`.
    rows = s["vocab_size_per_layer_input"]
    width = s["hidden_size_per_layer_input"]
    switches = {"qk_norm": "head", "value_norm": True, "attention_scale": 1.0, "layer_gain": True}
    whole = _gemma(s, rope=None, layer_embeddings=(rows, width) if width else None, **switches)
    whole = _with_experts(whole, s)
    overrides = {int(layer): own for layer, own in (s["per_layer_config"] or {}).items()}
    full = layers_of_type(s["layer_types"], "full_attention")
    own = overrides.get(full[0], {})
    # Only the layers with full attention may have overrides, and all of them the same.
    expected = dict.fromkeys(full, own) if own else {}
    if own.keys() - {"head_dim", "num_key_value_heads"} or overrides != expected:
        raise unsupported("per_layer_config", overrides)
    head_dim = own.get("head_dim", whole.head_dim)
    kv_heads = own.get("num_key_value_heads", whole.num_kv_heads)
    rope = read_rope(s["rope_parameters"]["full_attention"], head_dim)
    whole = whole.varied(
        full, head_dim=head_dim, num_kv_heads=kv_heads, rope=rope, keys_as_values=s["attention_k_eq_v"]
    )
    late = range(whole.num_layers - s["num_kv_shared_layers"], whole.num_layers)
    late_mlp_size = 2 * whole.mlp_size if s["use_double_wide_mlp"] else whole.mlp_size
    return whole.varied(late, reuses_keys=True, mlp_size=late_mlp_size)


def _with_experts(dense: Architecture, s: Settings) -> Architecture:
    count = s["num_experts"]
    active = s["top_k_experts"]
    size = s["moe_intermediate_size"]
    if not s["enable_moe_block"]:
        return dense
    if not (count and active and size):
        raise UserError("its enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
    experts = Experts(count=count, active=active, size=size, beside_mlp=True)
    return dataclasses.replace(dense, experts=experts, norms=(*dense.norms, "dense_output", "experts_output"))


def _makes_unused_keys(tensor: str, architecture: Architecture) -> bool:
    found = re.search(r"\.layers\.(\d+)\.self_attn\.[kv]_", tensor)
    if not found:
        return False
    layer = int(found[1])
    return layer < architecture.num_layers and architecture.layers[layer].reuses_keys


_GEMMA = LLAMA | OUTPUT_NORMS | in_layers("layers", {"mlp_norm": "pre_feedforward_layernorm"})
_GEMMA4 = {
    "layer_embeddings.table": "{base}.embed_tokens_per_layer",
    "layer_embeddings.projection": "{base}.per_layer_model_projection",
    "layer_embeddings.norm": "{base}.per_layer_projection_norm",
} | in_layers(
    "layers",
    {
        "own_embedding.gate": "per_layer_input_gate",
        "own_embedding.output": "per_layer_projection",
        "own_embedding.norm": "post_per_layer_input_norm",
        "gain": "layer_scalar",
        "experts.router": "router.proj",
        "experts.router.input_scale": "router.scale",
        "experts.router.output_scale": "router.per_expert_scale",
        "experts.norm": "pre_feedforward_layernorm_2",
        "dense_output_norm": "post_feedforward_layernorm_1",
        "experts_output_norm": "post_feedforward_layernorm_2",
    },
)

FAMILIES = {
    "gemma2": Family("Gemma2", _gemma2, _GEMMA),
    "gemma3_text": Family(
        "Gemma3Text",
        _gemma3,
        _GEMMA,
        language_class="Gemma3ForCausalLM",
        older_rope={"sliding_theta": "rope_local_base_freq"},
    ),
    "gemma4_text": Family(
        "Gemma4Text",
        _gemma4,
        _GEMMA | _GEMMA4,
        tensors=fused("experts.gate_up_proj", "experts.down_proj"),
        experts_module="experts",
        carries=_makes_unused_keys,
        language_class="Gemma4ForCausalLM",
        older_rope=None,
        ends_without_window=True,
    ),
}

"""DeepSeek-V3, and the families that have its latent attention."""

import dataclasses
import math

from jaxrlhf.hf.families.experts import FUSED, ROUTER, either, one_by_one, shared_expert
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import LLAMA, biases, layers_of_type, llama_like
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Experts, Latent

# Its makers' code and vLLM act on these, and Transformers does not.
_MUST_BE = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
EXPERT_MODULES = (
    ROUTER
    | shared_expert("shared_experts")
    | in_layers("layers", {"experts.router.choice_bias": "mlp.gate.e_score_correction_bias"})
)


def grouped_experts(s: Settings) -> Experts:
    s.ignore("num_mtp_layers", "num_nextn_predict_layers")
    return Experts(
        count=s["n_routed_experts"],
        active=s["num_experts_per_tok"],
        size=s["moe_intermediate_size"],
        normalized=s["norm_topk_prob"],
        scale=s["routed_scaling_factor"],
        sigmoid=True,
        groups=(s["topk_group"], s["n_group"]),
        shared_size=s["n_shared_experts"] * s["moe_intermediate_size"],
    )


def predicts_further_tokens(tensor: str, architecture: Architecture) -> bool:
    return tensor.startswith(f"model.layers.{architecture.num_layers}.")


def _with_latent_attention(s: Settings) -> Architecture:
    for name, wanted in (_MUST_BE | {"num_key_value_heads": s["num_attention_heads"]}).items():
        if s[name] not in (None, wanted):
            raise unsupported(name, s[name])
    s.ignore("qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux")
    latent = Latent(
        rank=s["kv_lora_rank"], query_rank=s["q_lora_rank"], rotary_dim=s["qk_rope_head_dim"], value_dim=s["v_head_dim"]
    )
    head_dim = s["qk_nope_head_dim"] + latent.rotary_dim
    rope = s["rope_parameters"]
    # YaRN's gain reaches only the rotary features, so these models scale the whole score as well.
    gain = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(rope.get("factor") or 1, 1))
    return llama_like(
        s,
        latent=latent,
        head_dim=head_dim,
        attention_scale=gain**2 / math.sqrt(head_dim),
        rope=read_rope(rope, latent.rotary_dim, positions=s["max_position_embeddings"]),
        interleaved_rope=bool(s["rope_interleave"]),
        **biases(s),
    )


def _deepseek_v3(s: Settings) -> Architecture:
    whole = _with_latent_attention(s)
    return whole.varied(range(s["first_k_dense_replace"], whole.num_layers), experts=grouped_experts(s))


def _glm4_moe_lite(s: Settings) -> Architecture:
    s.ignore("first_k_dense_replace")  # Transformers goes by the list, and the tensors are checked against that.
    return _with_latent_attention(s).varied(layers_of_type(s["mlp_layer_types"], "sparse"), experts=grouped_experts(s))


_LATENT = {
    "attention.query_down": "self_attn.q_a_proj",
    "attention.query_norm": "self_attn.q_a_layernorm",
    "attention.query_up": "self_attn.q_b_proj",
    "attention.down": "self_attn.kv_a_proj_with_mqa",
    "attention.norm": "self_attn.kv_a_layernorm",
    "attention.up": "self_attn.kv_b_proj",
}
_DEEPSEEK_V3 = Family(
    "DeepseekV3",
    _deepseek_v3,
    LLAMA | EXPERT_MODULES | in_layers("layers", _LATENT),
    tensors=either(one_by_one(), FUSED),
    carries=predicts_further_tokens,
    vllm_lora=False,  # vLLM decodes with a copy of kv_b_proj's weight, which no adapter reaches.
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe_lite": dataclasses.replace(_DEEPSEEK_V3, class_prefix="Glm4MoeLite", read=_glm4_moe_lite),
}

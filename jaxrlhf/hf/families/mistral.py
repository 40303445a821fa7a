"""Mistral, Ministral and Mixtral."""

from jaxrlhf.hf.families.experts import either, fused, one_by_one
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import LLAMA, llama_like, windows
from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings
from jaxrlhf.models.architecture import Architecture, Experts


def _mistral(s: Settings) -> Architecture:
    return llama_like(s, **windows(s))


def _ministral3(s: Settings) -> Architecture:
    rope = {name: value for name, value in s["rope_parameters"].items() if name != "max_position_embeddings"}
    beta = rope.pop("llama_4_scaling_beta", None)
    growth = (beta, rope["original_max_position_embeddings"]) if beta else None
    return llama_like(s, rope=read_rope(rope, s["head_dim"]), query_growth=growth, **windows(s))


def _mixtral(s: Settings) -> Architecture:
    s.ignore("router_jitter_noise")  # Like dropout.
    experts = Experts(count=s["num_local_experts"], active=s["num_experts_per_tok"], size=s["intermediate_size"])
    return llama_like(s, experts=experts, **windows(s))


FAMILIES = {
    "mistral": Family("Mistral", _mistral, LLAMA),
    "ministral3": Family("Ministral3", _ministral3, LLAMA, older_rope=None),
    "mixtral": Family(
        "Mixtral",
        _mixtral,
        LLAMA | in_layers("layers", {"experts.router": "block_sparse_moe.gate"}),
        tensors=either(
            one_by_one("block_sparse_moe", ("w1", "w3", "w2")),
            fused("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
        renames=((r"(?<=\d)\.mlp\.(?!.*lora_)", ".block_sparse_moe."),),
    ),
}

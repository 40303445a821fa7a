"""The model families. Each is a function from its config to an architecture, and a table of module names."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxrlhf.hf.rope import read_rope
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Family:
    class_prefix: str  # As in "Llama" + "ForSequenceClassification".
    read: Callable[[Settings], Architecture]
    modules: dict[str, str]  # Our modules to theirs. "{base}" is the base model's name and "{layer}" a number.
    base: str = "model"
    transposed: bool = False  # The layers' weights are stored as [inputs, outputs].
    layers_setting: str = "num_hidden_layers"
    language_class: str | None = None  # Where it is not the prefix + "ForCausalLM".
    config_type: str | None = None  # Where Transformers lacks the family: the one whose config has the same form.
    declares: tuple[str, ...] = ()  # Settings that it reads, and that would be refused for any other family.


def _llama_like(s: Settings, activation: str = "hidden_act", **switches: Any) -> Architecture:
    head_dim = s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]
    rope = s["rope_parameters"]
    if "sliding_attention" in rope:
        switches["sliding_rope"] = read_rope(rope["sliding_attention"], head_dim)
    return Architecture(
        vocab_size=s["vocab_size"],
        hidden_size=s["hidden_size"],
        mlp_size=s["intermediate_size"],
        num_layers=s["num_hidden_layers"],
        num_heads=s["num_attention_heads"],
        num_kv_heads=s["num_key_value_heads"] or s["num_attention_heads"],
        head_dim=head_dim,
        max_positions=s["max_position_embeddings"],
        norm_eps=s["rms_norm_eps"],
        activation=s[activation],
        rope=read_rope(rope.get("full_attention", rope), head_dim),
        tied_embeddings=s["tie_word_embeddings"],
        **switches,
    )


def _biases(s: Settings) -> dict[str, Any]:
    return {"qkv_bias": s["attention_bias"], "output_bias": s["attention_bias"]}


def _windows(s: Settings) -> dict[str, Any]:
    if set(s["layer_types"]) - {"full_attention", "sliding_attention"}:
        raise unsupported("layer_types", s["layer_types"])
    sliding = tuple(index for index, kind in enumerate(s["layer_types"]) if kind == "sliding_attention")
    return {"window": s["sliding_window"], "sliding_layers": sliding}


def _llama(s: Settings) -> Architecture:
    return _llama_like(s, mlp_bias=s["mlp_bias"], **_biases(s))


def _mistral(s: Settings) -> Architecture:
    if s["layer_types"]:
        return _llama_like(s, **_windows(s))
    sliding = range(s["num_hidden_layers"] if s["sliding_window"] else 0)
    return _llama_like(s, window=s["sliding_window"], sliding_layers=tuple(sliding))


def _qwen2(s: Settings) -> Architecture:
    return _llama_like(s, qkv_bias=True, **_windows(s))


def _qwen3(s: Settings) -> Architecture:
    return _llama_like(s, qk_norm=True, **_biases(s), **_windows(s))


def _internlm2(s: Settings) -> Architecture:
    bias = s["bias"] is not False
    return _llama_like(s, qkv="grouped", qkv_bias=bias, output_bias=bias)


def _gemma(s: Settings, **switches: Any) -> Architecture:
    return _llama_like(
        s,
        "hidden_activation",
        norm="rms_plus_one",
        output_norms=True,
        embedding_scale=s["hidden_size"] ** 0.5,
        attention_scale=s["query_pre_attn_scalar"] ** -0.5,
        logit_softcap=s["final_logit_softcapping"],
        **_biases(s),
        **_windows(s),
        **switches,
    )


def _gemma2(s: Settings) -> Architecture:
    return _gemma(s, attention_softcap=s["attn_logit_softcapping"])


def _gemma3(s: Settings) -> Architecture:
    return _gemma(s, qk_norm=True)


def _granite(s: Settings, **switches: Any) -> Architecture:
    return _llama_like(
        s,
        embedding_scale=s["embedding_multiplier"],
        attention_scale=s["attention_multiplier"],
        residual_scale=s["residual_multiplier"],
        logit_scale=1 / s["logits_scaling"],
        mlp_bias=bool(s["mlp_bias"]),
        **_biases(s),
        **switches,
    )


def _granite_hybrid(s: Settings) -> Architecture:
    """Only those that have neither Mamba layers nor experts."""
    if set(s["layer_types"]) - {"attention", "full_attention"}:
        raise unsupported("layer_types", sorted(set(s["layer_types"])))
    for name, wanted in (("num_local_experts", 0), ("position_embedding_type", "rope")):
        if s[name] != wanted:
            raise unsupported(name, s[name])
    s.ignore("mamba_*", "time_step_limit", "num_experts_per_tok", "router_aux_loss_coef", "output_router_logits")
    s.ignore("init_method", "normalization_function")
    return dataclasses.replace(_granite(s, fused_gate=True), mlp_size=s["shared_intermediate_size"])


def _classic(s: Settings, hidden: str, heads: str, **switches: Any) -> Architecture:
    """GPT-2 and the BERT line: learned positions, LayerNorm, biases everywhere and a plain MLP."""
    return Architecture(
        vocab_size=s["vocab_size"],
        hidden_size=s[hidden],
        num_heads=s[heads],
        num_kv_heads=s[heads],
        head_dim=s[hidden] // s[heads],
        rope=None,
        norm="layer",
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        tied_embeddings=s["tie_word_embeddings"],
        **switches,
    )


def _gpt2(s: Settings) -> Architecture:
    s.ignore("reorder_and_upcast_attn")  # Our attention scores are always float32.
    return _classic(
        s,
        "n_embd",
        "n_head",
        mlp_size=s["n_inner"] or 4 * s["n_embd"],
        num_layers=s["n_layer"],
        max_positions=s["n_positions"],
        norm_eps=s["layer_norm_epsilon"],
        activation=s["activation_function"],
        qkv="fused",
    )


def _bert(s: Settings, position_offset: int = 0) -> Architecture:
    return _classic(
        s,
        "hidden_size",
        "num_attention_heads",
        mlp_size=s["intermediate_size"],
        num_layers=s["num_hidden_layers"],
        max_positions=s["max_position_embeddings"] - position_offset,
        norm_eps=s["layer_norm_eps"],
        activation=s["hidden_act"],
        encoder=True,
        position_offset=position_offset,
        token_types=s["type_vocab_size"],
    )


def _roberta(s: Settings) -> Architecture:
    return _bert(s, position_offset=s["pad_token_id"] + 1)


def _distilbert(s: Settings) -> Architecture:
    s.ignore("sinusoidal_pos_embds")  # They are stored like learned ones.
    return _classic(
        s,
        "dim",
        "n_heads",
        mlp_size=s["hidden_dim"],
        num_layers=s["n_layers"],
        max_positions=s["max_position_embeddings"],
        norm_eps=1e-12,
        activation=s["activation"],
        encoder=True,
        pooler_activation="relu",
    )


def _in_layers(path: str, modules: dict[str, str]) -> dict[str, str]:
    return {f"layers.{ours}": f"{{base}}.{path}.{{layer}}.{theirs}" for ours, theirs in modules.items()}


_DECODER_HEADS = {"unembedding": "lm_head", "head.score": "score"}
_LLAMA = {"embedding": "{base}.embed_tokens", "norm": "{base}.norm", **_DECODER_HEADS} | _in_layers(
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
_GEMMA = _LLAMA | _in_layers(
    "layers",
    {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
_GRANITE_HYBRID = {name: module for name, module in _LLAMA.items() if name != "layers.mlp.gate"} | _in_layers(
    "layers", {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"}
)
_INTERNLM2 = {**_LLAMA, "embedding": "{base}.tok_embeddings", "unembedding": "output"} | _in_layers(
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
_GPT2 = {
    "embedding": "{base}.wte",
    "position_embedding": "{base}.wpe",
    "norm": "{base}.ln_f",
    **_DECODER_HEADS,
} | _in_layers(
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
_ENCODER = {
    "embedding": "{base}.embeddings.word_embeddings",
    "position_embedding": "{base}.embeddings.position_embeddings",
    "type_embedding": "{base}.embeddings.token_type_embeddings",
    "norm": "{base}.embeddings.LayerNorm",
    "head.score": "classifier",
}
_BERT = {**_ENCODER, "head.pooler": "{base}.pooler.dense"} | _in_layers(
    "encoder.layer",
    {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
)
_ROBERTA = _BERT | {"head.pooler": "classifier.dense", "head.score": "classifier.out_proj"}
_DISTILBERT = {**_ENCODER, "head.pooler": "pre_classifier"} | _in_layers(
    "transformer.layer",
    {
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up": "ffn.lin1",
        "mlp.down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
)

FAMILIES = {  # By `model_type`.
    "llama": Family("Llama", _llama, _LLAMA),
    "mistral": Family("Mistral", _mistral, _LLAMA),
    "qwen2": Family("Qwen2", _qwen2, _LLAMA),
    "qwen3": Family("Qwen3", _qwen3, _LLAMA),
    "gemma2": Family("Gemma2", _gemma2, _GEMMA),
    "gemma3_text": Family("Gemma3Text", _gemma3, _GEMMA, language_class="Gemma3ForCausalLM"),
    "granite": Family("Granite", _granite, _LLAMA),
    "granitemoehybrid": Family(
        "GraniteMoeHybrid", _granite_hybrid, _GRANITE_HYBRID, declares=("position_embedding_type",)
    ),
    "internlm2": Family("InternLM2", _internlm2, _INTERNLM2, config_type="llama"),
    "gpt2": Family(
        "GPT2",
        _gpt2,
        _GPT2,
        base="transformer",
        transposed=True,
        layers_setting="n_layer",
        language_class="GPT2LMHeadModel",
    ),
    "bert": Family("Bert", _bert, _BERT, base="bert"),
    "roberta": Family("Roberta", _roberta, _ROBERTA, base="roberta"),
    "distilbert": Family("DistilBert", _distilbert, _DISTILBERT, base="distilbert", layers_setting="n_layers"),
}

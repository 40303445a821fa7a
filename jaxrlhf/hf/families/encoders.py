"""BERT, RoBERTa, DistilBERT, DeBERTa and ModernBERT."""

import dataclasses
from typing import Any

from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.gpt import classic
from jaxrlhf.hf.families.llama import biases, llama_like, windows
from jaxrlhf.hf.settings import Settings, unsupported
from jaxrlhf.models.architecture import Architecture, Pooler, RelativePositions

_POST_NORM: dict[str, Any] = {"residual": "normed", "embedding_norm": True, "final_norm": False}


def _bert(s: Settings, position_offset: int = 0) -> Architecture:
    return classic(
        s,
        "hidden_size",
        "num_attention_heads",
        mlp_size=s["intermediate_size"],
        num_layers=s["num_hidden_layers"],
        max_positions=s["max_position_embeddings"] - position_offset,
        norm_eps=s["layer_norm_eps"],
        activation=s["hidden_act"],
        position_offset=position_offset,
        token_types=s["type_vocab_size"],
        pooler=Pooler(),
        **_POST_NORM,
    )


def _roberta(s: Settings) -> Architecture:
    return _bert(s, position_offset=s["pad_token_id"] + 1)


def _distilbert(s: Settings) -> Architecture:
    s.ignore("sinusoidal_pos_embds")  # They are stored like learned ones.
    sizes = {"mlp_size": s["hidden_dim"], "num_layers": s["n_layers"], "max_positions": s["max_position_embeddings"]}
    return classic(
        s, "dim", "n_heads", norm_eps=1e-12, activation=s["activation"], pooler=Pooler("relu"), **sizes, **_POST_NORM
    )


def _deberta(s: Settings) -> Architecture:
    """Only the variant that DeBERTa-v3 uses is supported."""
    s.ignore("legacy", "pooler_hidden_size", "attention_head_size", "embedding_size")  # The shapes are checked.
    supported = {
        "relative_attention": s["relative_attention"],
        "share_att_key": s["share_att_key"],
        "pos_att_type": set(s["pos_att_type"] or ()) == {"c2p", "p2c"},
        "conv_kernel_size": not s["conv_kernel_size"],
    }
    for name, is_supported in supported.items():
        if not is_supported:
            raise unsupported(name, s[name])
    reach = s["max_relative_positions"] if s["max_relative_positions"] > 0 else s["max_position_embeddings"]
    buckets = max(s["position_buckets"] or 0, 0)
    is_normed = "layer_norm" in (s["norm_rel_ebd"] or "")
    whole = _bert(s)
    return dataclasses.replace(
        whole,
        learned_positions=s["position_biased_input"],
        relative_positions=RelativePositions(buckets or reach, reach if buckets else None, is_normed),
        attention_scale=(3 * whole.head_dim) ** -0.5,
        pooler=Pooler(s["pooler_hidden_act"]),
    )


def _modernbert(s: Settings) -> Architecture:
    s.ignore("initializer_cutoff_factor", "decoder_bias", "sparse_pred*", "deterministic_flash_attn", "*_rope_theta")
    s.ignore("global_attn_every_n_layers", "layer_norm_eps", "reference_compile", "repad_logits_with_grad")
    whole = llama_like(
        s,
        activation=s["hidden_activation"],
        norm="layer" if s["norm_bias"] else "layer_without_bias",
        norm_eps=s["norm_eps"],
        embedding_norm=True,
        qkv="fused",
        fused_gate=True,
        mlp_bias=s["mlp_bias"],
        pooler=Pooler(s["classifier_activation"], s["classifier_bias"], True, s["classifier_pooling"] == "mean"),
        **biases(s),
        **windows(s) | {"window": s["local_attention"] // 2 + 1},
    )
    return whole.varied([0], norms=("mlp",))  # The embedding's norm has just run.


_ENCODER = {
    "embedding": "{base}.embeddings.word_embeddings",
    "position_embedding": "{base}.embeddings.position_embeddings",
    "type_embedding": "{base}.embeddings.token_type_embeddings",
    "embedding_norm": "{base}.embeddings.LayerNorm",
    "head.score": "classifier",
}
_BERT = {**_ENCODER, "head.pooler": "{base}.pooler.dense"} | in_layers(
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
_DISTILBERT = {**_ENCODER, "head.pooler": "pre_classifier"} | in_layers(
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
_DEBERTA = {
    **_BERT,
    "distance_embedding": "{base}.encoder.rel_embeddings",
    "distance_norm": "{base}.encoder.LayerNorm",
    "head.pooler": "pooler.dense",
} | in_layers("encoder.layer", {f"attention.{x}": f"attention.self.{x}_proj" for x in ("query", "key", "value")})
_MODERNBERT = {
    "embedding": "{base}.embeddings.tok_embeddings",
    "embedding_norm": "{base}.embeddings.norm",
    "norm": "{base}.final_norm",
    "head.pooler": "head.dense",
    "head.norm": "head.norm",
    "head.score": "classifier",
} | in_layers(
    "layers",
    {
        "attention_norm": "attn_norm",
        "attention.qkv": "attn.Wqkv",
        "attention.output": "attn.Wo",
        "mlp_norm": "mlp_norm",
        "mlp.up": "mlp.Wi",
        "mlp.down": "mlp.Wo",
    },
)

FAMILIES = {
    "bert": Family("Bert", _bert, _BERT, base="bert"),
    "roberta": Family("Roberta", _roberta, _ROBERTA, base="roberta"),
    "xlm-roberta": Family("XLMRoberta", _roberta, _ROBERTA, base="roberta"),
    "distilbert": Family("DistilBert", _distilbert, _DISTILBERT, base="distilbert", layers_setting="n_layers"),
    "deberta-v2": Family("DebertaV2", _deberta, _DEBERTA, base="deberta"),
    "modernbert": Family(
        "ModernBert",
        _modernbert,
        _MODERNBERT,
        declares=("position_embedding_type",),  # Transformers does not read it.
        older_rope={"rope_theta": "global_rope_theta", "sliding_theta": "local_rope_theta"},
    ),
}

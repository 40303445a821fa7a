"""Tiny random models that Transformers builds and saves, and a tokenizer for them."""

import functools
import json
import shutil

import numpy as np
import safetensors.numpy
import tokenizers
import transformers

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "good", "bad", "today", "user"]
VOCAB = 320
END, BOS, TURN, PAD = range(4)

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_ENCODER = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
_GEMMA = _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 4, "final_logit_softcapping": 3.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
}
_GRANITE = _DECODER | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0, 1.5, 2.5], "long_factor": [9.0] * 3}
_GROWING = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8, "mscale": 2.0, "mscale_all_dim": 1.0}
_GEMMA4 = _DECODER | {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 4,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "use_double_wide_mlp": True,
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
_GEMMA4_LARGE = _GEMMA4 | _ALTERNATING | {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
_GEMMA4_LARGE |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
_QWEN3_5 = _DECODER | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 0]},
}
_QWEN3_5_MOE = {name: value for name, value in _QWEN3_5.items() if name != "intermediate_size"} | _ROUTED
_QWEN3_5_MOE |= {"num_experts": 8, "shared_expert_intermediate_size": 16}
# A token selects 2 groups of 3 keys, which straddle pages. With few indexer heads, many scores would tie at 0.
_QWEN4 = {"hc_count": 3, "hc_lowrank": 10, "indexer_budget": 6, "indexer_compress_ratio": 3}
_QWEN4 |= {"indexer_n_heads": 16, "indexer_head_dim": 12}
_QWEN4 |= {"rope_parameters": _QWEN3_5["rope_parameters"] | {"partial_rotary_factor": 0.5}}
_QWEN4_MOE = {"indexer_budget": 8, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid", "norm_topk_prob": False}
_GLM4_MOE = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "use_qk_norm": True}
_LATENT = _DECODER | _ROUTED | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_LATENT |= {"kv_lora_rank": 14, "q_lora_rank": 20, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12}
_QWEN3_NEXT = _QWEN3_5_MOE | {"intermediate_size": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
DECODERS = {
    "llama": ("llama", _DECODER),
    "llama3": ("llama", _DECODER | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16}),
    "llama_biased": ("llama", _DECODER | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": ("mistral", _DECODER | {"sliding_window": 4}),
    "qwen2": ("qwen2", _DECODER | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 16, "rope_parameters": _YARN}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _GEMMA3_ROPE},
    ),
    "granite": ("granite", _GRANITE),
    "granite4": ("granitemoehybrid", _GRANITE | _GRANITE_4 | {"shared_intermediate_size": 48, "mamba_n_heads": 4}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}),
    "phi3": (
        "phi3",
        _DECODER
        | {"rope_parameters": _LONGROPE, "partial_rotary_factor": 0.75, "sliding_window": 4}
        | {"original_max_position_embeddings": 256, "max_position_embeddings": 2048},
    ),
    "olmo3": ("olmo3", _DECODER | _ALTERNATING | {"rope_scaling": _YARN}),
    "smollm3": ("smollm3", _DECODER | {"num_hidden_layers": 5, "no_rope_layer_interval": 2}),
    "ministral3": ("ministral3", _DECODER | {"head_dim": 16, "rope_parameters": _YARN | _GROWING}),
    "gpt_neox": ("gpt_neox", _ENCODER | {"rotary_pct": 0.5, "rotary_emb_base": 300}),
    "codegen": ("codegen", {"n_embd": 64, "n_layer": 2, "n_head": 8, "n_positions": 256, "rotary_dim": 4}),
    "glm": ("glm", _DECODER | {"head_dim": 16}),
    "glm4": ("glm4", _DECODER | {"head_dim": 16}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_large": ("gemma4_text", _GEMMA4_LARGE),
    "gemma4_moe": ("gemma4_text", _GEMMA4_LARGE | _GEMMA4_EXPERTS),
    "qwen3_moe": ("qwen3_moe", _DECODER | _ROUTED | {"num_experts": 8, "head_dim": 16, "norm_topk_prob": True}),
    "qwen3_moe_mixed": ("qwen3_moe", _DECODER | _ROUTED | {"num_experts": 8, "mlp_only_layers": [1]}),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "mixtral": ("mixtral", _DECODER | _EXPERTS),
    "glm4_moe": ("glm4_moe", _DECODER | _ROUTED | _GLM4_MOE | {"num_hidden_layers": 3, "attention_bias": True}),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"first_k_dense_replace": 1, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "glm4_moe_lite": (  # With the other choice in each of latent attention's settings.
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": None, "v_head_dim": 22, "rope_interleave": False, "attention_bias": True},
    ),
    "qwen3_next": ("qwen3_next", _QWEN3_NEXT | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt_oss": (
        "gpt_oss",
        _DECODER
        | _EXPERTS
        | {"head_dim": 16, "sliding_window": 4, "swiglu_limit": 1.0, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_deep": (
        "qwen3_5_text",
        _QWEN3_5 | {"num_hidden_layers": 6, "layer_types": (["linear_attention"] * 2 + ["full_attention"]) * 2},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "qwen4": ("qwen4_text", _QWEN3_5 | _QWEN4),
    "qwen4_moe": ("qwen4_moe_text", _QWEN3_5_MOE | _QWEN4 | _QWEN4_MOE),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_IMAGES = {"image_size": 8, "patch_size": 4}
# Their type, their text model, and their vision tower.
WRAPPERS = {
    "wrapped_gemma3": ("gemma3", "gemma3", _TOWER | _IMAGES),
    "wrapped_mistral3": ("mistral3", "ministral3", _TOWER | _IMAGES | {"head_dim": 8}),
    "wrapped_qwen3_5": ("qwen3_5", "qwen3_5", _QWEN_TOWER),
    "wrapped_qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", _QWEN_TOWER),
    "wrapped_qwen4": ("qwen4", "qwen4", _QWEN_TOWER),
    "wrapped_qwen4_moe": ("qwen4_moe", "qwen4_moe", _QWEN_TOWER),
    "wrapped_gemma4": ("gemma4", "gemma4", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}),
}
_DEBERTA = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
    "position_buckets": 8,
    "max_relative_positions": 20,
    "norm_rel_ebd": "layer_norm",
}
_MODERNBERT = _ENCODER | {"num_hidden_layers": 4, "local_attention": 6, "cls_token_id": BOS, "sep_token_id": END}
ENCODERS = {
    "bert": ("bert", _ENCODER),
    "roberta": ("roberta", _ENCODER),
    "xlm-roberta": ("xlm-roberta", _ENCODER),
    "deberta": ("deberta-v2", _ENCODER | _DEBERTA),
    "modernbert": ("modernbert", _MODERNBERT),
    "modernbert_mean": ("modernbert", _MODERNBERT | {"classifier_pooling": "mean", "norm_bias": True}),
    "distilbert": ("distilbert", {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4}),
}


@functools.cache
def _byte_level_bpe(words):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|end|>", "<s>", "<|turn|>", "<pad>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(words), *words, "assistant"], trainer)
    backend.add_tokens([f"<filler{index}>" for index in range(backend.get_vocab_size(), VOCAB)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return backend.to_str()


def make_tokenizer(*, template=CHAT_TEMPLATE, pad="<pad>", words=tuple(WORDS)):
    backend = tokenizers.Tokenizer.from_str(_byte_level_bpe(words))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|end|>", pad_token=pad, chat_template=template
    )


class Zoo:
    """Gives the folder of a tiny model, and builds it on first use."""

    def __init__(self, root):
        self._root, self._made = root, {}

    def __call__(self, name="llama", head="language", *, seed=0, tokenizer=None, **settings):
        key = repr((name, head, seed, tokenizer, settings))
        if key not in self._made:
            folder = self._made[key] = str(self._root / f"{name}-{len(self._made)}")
            config = _config(name, **({"num_labels": 1} if head == "score" else {}) | settings)
            import torch

            torch.manual_seed(seed)
            model = _auto(head, config).from_config(config)
            with torch.no_grad():  # Norms of 1 and biases of 0 would hide a missing one.
                for parameter in model.parameters():
                    parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.12))
                for tensor, values in model.state_dict().items():
                    if tensor.endswith(("correction_bias", "layer_scalar")):
                        values.add_(0.1 * torch.randn_like(values))
                    if "gemma4" in name and tensor.endswith("q_norm.weight"):  # It has no other scale on its scores.
                        values.mul_(0.4)
                    if tensor.endswith("A_log"):  # States that last, so that a leak or a lost one shows.
                        values.sub_(5)
            model.save_pretrained(folder)
            make_tokenizer(**tokenizer or {}).save_pretrained(folder)
        return self._made[key]


def _config(name, **settings):
    if name in WRAPPERS:
        model_type, text, tower = WRAPPERS[name]
        labels = {"num_labels": settings.pop("num_labels")} if "num_labels" in settings else {}
        # Transformers' wrapper of Gemma 3 has no cap.
        text = _config(text, **({"final_logit_softcapping": None} if text == "gemma3" else {}) | settings)
        own = {"text_config": text.to_dict(), "vision_config": dict(tower), "pad_token_id": PAD, **labels}
        return transformers.AutoConfig.for_model(model_type, tie_word_embeddings=text.tie_word_embeddings, **own)
    model_type, sizes = (DECODERS | ENCODERS).get(name, (name, _DECODER))
    defaults = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": PAD}
    return transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(defaults | sizes | settings)))


def _auto(head, config):
    if head == "score":
        _ensure_classifier(type(config))
        return transformers.AutoModelForSequenceClassification
    if head == "language":
        is_wrapper = hasattr(config, "vision_config")
        return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    return transformers.AutoModelForMaskedLM if head == "masked" else transformers.AutoModel


def _ensure_classifier(config_class):
    """For a family that has none, Transformers' generic one, as docs/reference/models.md has it."""
    if config_class not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        from transformers.modeling_layers import GenericForSequenceClassification

        base = transformers.MODEL_MAPPING[config_class].__base__
        name = config_class.__name__.replace("Config", "ForSequenceClassification")  # As Gemma 3's and Qwen3.5's.
        classifier = type(name, (GenericForSequenceClassification, base), {})
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.register(config_class, classifier, exist_ok=True)


def load_torch(folder, head="language"):
    """The model in Transformers, which must find every key that it wants and no other."""
    model, report = _auto(head, transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, attn_implementation="eager", dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    model.get_input_embeddings().padding_idx = None  # Or the row of a pad id that is also the end id never learns.
    return model.eval()


def edited_copy(folder, out, *, without=(), **settings):
    """A copy of a model folder with other settings in its config.json."""
    shutil.copytree(folder, out)
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | settings))
    return str(out)


def as_internlm2(llama, folder, **settings):
    """Writes a tiny Llama in InternLM2's layout, and gives its tensors."""
    unused = ["attention_bias", "mlp_bias", "head_dim", "rope_parameters"]
    rope = {"rope_theta": 10_000, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    edited_copy(llama, folder, without=unused, model_type="internlm2", bias=False, **rope, **settings)
    arrays = {name: tensor.numpy() for name, tensor in load_torch(llama).state_dict().items()}
    for layer in range(2):
        q, k, v = (arrays.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv")
        size = len(k) // 2
        groups = [
            (q[2 * size * g : 2 * size * (g + 1)], k[size * g : size * (g + 1)], v[size * g : size * (g + 1)])
            for g in range(2)
        ]
        arrays[f"model.layers.{layer}.attention.wqkv.weight"] = np.concatenate([part for g in groups for part in g])
    renamed = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    for old, new in renamed.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return arrays


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]

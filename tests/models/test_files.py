"""Other forms in which files hold a model: fused, quantised, pickled, or under its makers' own names."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from jaxrlhf import UserError, config, families
from jaxrlhf.hf.families import FAMILIES
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model
from tests.harness import load, our_logits, torch_logits, write_export
from tests.marks import tiered
from tests.models.comparisons import SEQUENCES, check_against_transformers, check_greedy_decoding, rewritten, tensors_of
from tests.tiny import edited_copy, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")
IDS = SEQUENCES[0]
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def assert_same_logits(folder, theirs, **options):
    model, context = load(folder, **options)
    np.testing.assert_allclose(our_logits(model, [IDS])[0], torch_logits(theirs, IDS), atol=1e-4)
    return model, context


@pytest.mark.parametrize(
    "name", tiered(["mixtral", "qwen3_moe", "granitemoe", "wrapped_gemma3", "gpt_neox"], ["mixtral"])
)
def test_the_names_and_shapes_that_transformers_has_in_memory(zoo, tmp_path, name):
    theirs = load_torch(zoo(name))
    assert theirs.state_dict().keys() != tensors_of(zoo(name)).keys()
    model, _ = assert_same_logits(rewritten(zoo(name), tmp_path / "m", theirs.state_dict()), theirs)
    torch.testing.assert_close(load_torch(write_export(model, tmp_path)).state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("block", "suffix", "settings"),
    [
        ((16, 8), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 8]}),  # 24 rows: a ragged block.
        (None, "_scale_inv", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((1, 999), "_scale", COMPRESSED),
        ((16, 8), "_scale", COMPRESSED | {"config_groups": {"group_0": {"weights": {"block_structure": [16, 8]}}}}),
    ],
)
def test_fp8_is_expanded(zoo, tmp_path, block, suffix, settings):
    plain, stored = tensors_of(zoo("qwen3_moe")), tensors_of(zoo("qwen3_moe"))
    for name, weight in [(name, weight) for name, weight in plain.items() if name.endswith("_proj.weight")]:
        (rows, columns), (height, width) = weight.shape, block or weight.shape
        scales = 0.01 + 0.01 * torch.rand(-(-rows // height), -(-columns // width))
        each = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        stored[name], stored[name + suffix] = (weight / each).to(torch.float8_e4m3fn), scales if block else scales[0, 0]
        stored[name.replace("weight", "activation_scale")], plain[name] = torch.ones(()), stored[name].float() * each
    theirs = load_torch(rewritten(zoo("qwen3_moe"), tmp_path / "plain", plain))
    model, _ = assert_same_logits(
        rewritten(zoo("qwen3_moe"), tmp_path / "m", stored, quantization_config=settings), theirs
    )
    torch.testing.assert_close(load_torch(write_export(model, tmp_path)).state_dict(), theirs.state_dict())


def test_mxfp4_is_expanded_as_transformers_does_it(zoo, tmp_path):
    plain, stored = tensors_of(zoo("gpt_oss")), tensors_of(zoo("gpt_oss"))
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float()
    theirs = load_torch(rewritten(zoo("gpt_oss"), tmp_path / "plain", plain))
    folder = rewritten(zoo("gpt_oss"), tmp_path / "m", stored, quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(folder, theirs, mesh=config.Mesh(expert=2, tensor=2))


def pickled(folder, out, tensors):
    (Path(edited_copy(folder, out)) / "model.safetensors").unlink()
    places = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if places[name] == file}, out / file)
    (out / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return str(out)


def test_pickles_are_converted_once_where_pytorch_is_installed(zoo, tmp_path, log_lines, monkeypatch):
    theirs = load_torch(zoo("llama3"))
    folder = pickled(zoo("llama3"), tmp_path / "m", theirs.state_dict())
    assert_same_logits(folder, theirs)
    load(folder)
    assert sum("Converting" in line for line in log_lines) == 2
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"Pickled.*save_pretrained"):
        ModelFiles(folder).weight_files  # noqa: B018


def test_a_pickle_that_would_run_code_is_refused(zoo, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="could run code"):
        load(pickled(zoo(), tmp_path / "m", {"a": Trap(), "b": Trap()}))
    assert not (tmp_path / "ran").exists()


def as_chatglm(zoo, out, **changes):
    """The names and settings are those of modeling_chatglm.py and config.json of chatglm3-6b."""
    glm = zoo("glm", rope_parameters={"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5})
    tensors = tensors_of(glm)
    for layer, leaf in ((layer, leaf) for layer in range(2) for leaf in ("weight", "bias")):
        parts = [tensors.pop(f"model.layers.{layer}.self_attn.{part}_proj.{leaf}") for part in "qkv"]
        tensors[f"model.layers.{layer}.self_attention.query_key_value.{leaf}"] = torch.cat(parts)
    for old, new in {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    rewritten(glm, out, tensors | {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)})
    settings = {
        "model_type": "chatglm",
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "ffn_hidden_size": 64,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "rmsnorm": True,
        "hidden_size": 32,
        "kv_channels": 16,
        "layernorm_epsilon": 1.5625e-07,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "num_attention_heads": 4,
        "num_layers": 2,
        "original_rope": True,
        "padded_vocab_size": 320,
        "post_layer_norm": True,
        "seq_length": 256,
        "rope_ratio": 0.05,
    }
    (out / "config.json").write_text(json.dumps(settings | changes))
    return glm, tensors


def as_moss(zoo, out):
    """modeling_moss.py has CodeGen's names, and a mask among its tensors."""
    tensors = tensors_of(zoo("codegen"))
    stored = tensors | {"transformer.h.0.attn.causal_mask": torch.ones(4, 4, dtype=torch.bool)}
    rewritten(zoo("codegen"), out, stored, model_type="moss", wbits=32, groupsize=128)
    return zoo("codegen"), tensors


@pytest.mark.parametrize("rearrange", tiered([as_chatglm, as_moss], [as_chatglm]))
def test_families_that_transformers_lacks_match_their_twins(zoo, tmp_path, rearrange, log_lines):
    twin, tensors = rearrange(zoo, tmp_path / "m")
    model, context = assert_same_logits(str(tmp_path / "m"), theirs := load_torch(twin))
    check_greedy_decoding(model, context, theirs, SEQUENCES, 3)
    torch.testing.assert_close(tensors_of(out := write_export(model, tmp_path)), tensors)
    assert load(str(out))[0].network.architecture == model.network.architecture
    assert not any("no effect" in line for line in log_lines)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"position_encoding_2d": True}, "first ChatGLM"),
        ({"rope_ratio": 16}, "rope_ratio"),
        ({"rmsnorm": False}, "rmsnorm"),
    ],
)
def test_other_chatglms_are_refused(zoo, tmp_path, changes, words):
    as_chatglm(zoo, tmp_path / "m", **changes)
    with pytest.raises(UserError, match=words):
        load(str(tmp_path / "m"))


@pytest.mark.slow
def test_the_manuals_own_family_matches_transformers(zoo, tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "starcoder2", raising=False)
    folder = zoo("starcoder2", sliding_window=4)
    with pytest.raises(UserError, match=r"'starcoder2' is not among.*families\.register"):
        load(folder)
    monkeypatch.setitem(FAMILIES, "starcoder2", families.Family("Starcoder2", FAMILIES["llama"].read, {}))
    page = (Path(__file__).parents[2] / "docs/how-to/families.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    check_against_transformers(folder, tmp_path)


def test_mistral_smalls_tokenizer_gets_its_processors_template_and_transformers_correction(zoo, tmp_path):
    folder = Path(edited_copy(zoo("wrapped_mistral3"), tmp_path / "m", transformers_version="4.50.0"))
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "[INST]{{ messages[0].content }}"}))
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {f"spare{n}": n for n in range(320, 101_000)}  # It leaves smaller ones alone.
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer = open_model(config.Model(folder)).tokenizer
    assert tokenizer.render([{"role": "user", "content": "cat"}]) == "[INST]cat"
    assert [word for word, _ in tokenizer.hf.backend_tokenizer.pre_tokenizer.pre_tokenize_str("eBay")] == ["e", "Bay"]

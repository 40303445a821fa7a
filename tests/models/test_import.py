"""What is read from a model folder, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jaxrlhf import UserError, config
from jaxrlhf.hf import tensors
from jaxrlhf.hf.description import description_files
from jaxrlhf.hf.folder import open_model
from tests.harness import load, our_logits, torch_logits
from tests.tiny import END, TURN, edited_copy, load_torch, make_tokenizer

pytestmark = pytest.mark.usefixtures("few_devices")
IDS = list(range(5, 45))


def with_tensors(folder, out, edit):
    edited_copy(folder, out)
    arrays = safetensors.numpy.load_file(out / "model.safetensors")
    safetensors.numpy.save_file(edit(arrays), out / "model.safetensors", {"format": "pt"})
    return str(out)


def test_sharded_bfloat16_files_go_straight_into_shards(zoo, tmp_path, monkeypatch):
    load_torch(zoo()).to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    make_tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    read, read_file = {}, tensors.ocp.load
    monkeypatch.setattr(tensors.ocp, "load", lambda *arguments: read.update(found := read_file(*arguments)) or found)
    model, _ = load(str(tmp_path), mesh=config.Mesh(fsdp=2, tensor=2))
    np.testing.assert_allclose(our_logits(model, [IDS])[0], torch_logits(load_torch(tmp_path), IDS), atol=1e-4)
    matrices = [array for array in read.values() if array.ndim == 2]
    assert len(matrices) == 16
    assert all(array.addressable_shards[0].data.size * 4 == array.size for array in matrices)


def test_rope_in_its_older_spelling(zoo, tmp_path):
    scaling = json.loads((Path(zoo("llama3")) / "config.json").read_text())["rope_parameters"]
    theta = scaling.pop("rope_theta")
    older = edited_copy(
        zoo("llama3"), tmp_path / "m", without=["rope_parameters"], rope_theta=theta, rope_scaling=scaling
    )
    expected = torch_logits(load_torch(zoo("llama3")), IDS)
    np.testing.assert_allclose(our_logits(load(older)[0], [IDS])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type 'mamba'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 5.0}}, "spiral"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0, "mrope_section": [2]}}, "mrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"intermediate_size": 48}, r"mlp\.\w+\.weight has shape"),
        ("llama", {"num_hidden_layers": 1}, r"has model\.layers\.1\..*its config does not use"),
        ("llama", {"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ("llama", {"attention_bias": True}, r"lacks .*_proj\.bias"),
        ("llama_biased", {"mlp_bias": False}, r"has .*mlp.*bias.*its config does not use"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_large", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ("qwen4_moe", {"ple_layer_ids": [1]}, "ple_layer_ids"),
        ("qwen4_moe", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(zoo, tmp_path, name, settings, message):
    with pytest.raises(UserError, match=message):
        load(edited_copy(zoo(name), tmp_path / "m", **settings))


def test_a_setting_that_transformers_ignores_too_is_named_in_a_warning(zoo, tmp_path, log_lines):
    open_model(config.Model(edited_copy(zoo(), tmp_path / "m", residual_gain=2)))
    assert any("residual_gain" in line for line in log_lines)


def test_an_output_head_that_is_declared_tied_but_differs_is_refused(zoo, tmp_path):
    with pytest.raises(UserError, match="tie_word_embeddings"):
        load(edited_copy(zoo(), tmp_path / "m", tie_word_embeddings=True))
    copy = {
        "lm_head.weight": safetensors.numpy.load_file(f"{zoo('llama3')}/model.safetensors")["model.embed_tokens.weight"]
    }
    assert load(with_tensors(zoo("llama3"), tmp_path / "copy", lambda arrays: arrays | copy))[0].weights


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_cut_off_file_is_named(zoo, tmp_path, kept):
    file = Path(edited_copy(zoo(), tmp_path / "m")) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"model\.safetensors"):
        load(str(file.parent))


def test_remote_code_runs_only_when_asked_for(zoo, tmp_path):
    folder = Path(edited_copy(zoo(), tmp_path / "m"))
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): ...\n"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="trust_remote_code=True"):
        open_model(config.Model(folder))
    assert type(open_model(config.Model(folder, trust_remote_code=True)).tokenizer.hf).__name__ == "Own"


def test_a_model_without_a_head_cannot_score(zoo):
    with pytest.raises(UserError, match="no trained head"):
        load(zoo(), "linear")


def test_a_shorter_gemma_4_critic_ends_as_transformers_needs_and_its_config_is_cut(zoo, tmp_path):
    kinds, overrides = ["sliding_attention", "full_attention"] * 2, {"1": {"head_dim": 16}, "3": {"head_dim": 16}}
    folder = edited_copy(
        zoo("gemma4_large"), tmp_path / "m", num_hidden_layers=4, layer_types=kinds, per_layer_config=overrides
    )
    with pytest.raises(UserError, match=r"critic.num_layers to one of \[2, 4\]"):
        open_model(config.Critic(folder, num_layers=3))
    files = description_files(open_model(config.Critic(folder, num_layers=2)), is_classifier=True)
    assert transformers.AutoConfig.for_model(**json.loads(files["config.json"])).layer_types == kinds[:2]


def test_an_encoder_cannot_be_a_policy(zoo):
    with pytest.raises(UserError, match="encoder"):
        load(zoo("bert", "score"), trained=True)


def test_stop_ids_come_from_the_generation_config(zoo, tmp_path):
    folder = Path(edited_copy(zoo(), tmp_path / "m"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [TURN, 77]}))
    assert open_model(config.Model(folder)).stop_ids() == [TURN, 77, END]


def test_a_template_that_prints_the_date_gives_the_same_text_on_any_day(zoo):
    tokenizer = open_model(config.Model(zoo(), chat_template="{{ strftime_now('%d %b %Y') }}")).tokenizer
    assert tokenizer.render([{"role": "user", "content": "cat"}]) == "26 Jul 2024"


def test_mistral_with_layer_types_and_a_neutral_rotary_factor(zoo, tmp_path):
    settings = {"layer_types": ["full_attention", "sliding_attention"], "partial_rotary_factor": 1.0, "head_dim": 8}
    folder = edited_copy(zoo("mistral"), tmp_path / "m", **settings)
    np.testing.assert_allclose(our_logits(load(folder)[0], [IDS])[0], torch_logits(load_torch(folder), IDS), atol=1e-4)

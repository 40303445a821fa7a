"""Latent attention's cache, and what the published files of these families and of Qwen3-Next hold."""

import json

import jax
import jax.numpy as jnp
import pytest
import torch

from benchmarks.counted.launches import planned
from jaxrlhf import UserError, config
from jaxrlhf.hf.description import description_files
from jaxrlhf.hf.folder import open_model, read_architecture
from jaxrlhf.kernels.paged.choice import PagedUse, choose_paged
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import TPU
from tests.harness import load, write_export
from tests.marks import EXHAUSTIVE
from tests.models.comparisons import check_against_transformers, rewritten, tensors_of
from tests.rollout.helpers import make

pytestmark = pytest.mark.usefixtures("few_devices")
_ROUTING = {"topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
# Transformers' default sizes are those of DeepSeek-V3, GLM-4.7-Flash and Qwen3-Next-80B-A3B.
PUBLISHED = {
    "deepseek_v3": _ROUTING | {"scoring_func": "sigmoid", "moe_layer_freq": 1, "ep_size": 1, "seq_aux": True},
    "glm4_moe_lite": _ROUTING | {"first_k_dense_replace": 1, "partial_rotary_factor": 1.0},
    "qwen3_next": {"full_attention_interval": 4, "partial_rotary_factor": 0.25, "use_sliding_window": False},
}


def test_the_cache_holds_a_latent_and_a_rotary_key_for_each_token(zoo):
    sampler, _ = make(zoo("deepseek_v3"))
    cache, decoding = sampler.run.empty(), sampler.decoding
    tokens = decoding.shards * decoding.cache_shape.pages * decoding.cache_shape.page
    assert [pool.size / tokens for pool in cache.pages.values()] == [14 + 8] * 2  # The heads would take 4 x (18 + 12).


def test_deepseek_v3s_published_settings(log_lines):
    settings = PUBLISHED["deepseek_v3"] | {
        "rope_theta": 10_000,
        "rope_scaling": _YARN,
        "max_position_embeddings": 163840,
    }
    _, a = read_architecture(settings | {"model_type": "deepseek_v3"}, "m")
    assert a.cached_features() == a.cached_features(devices=8) == 61 * 576
    assert a.attention_scale == pytest.approx(0.1352338) and a.rope.gain == 1
    assert a.expert_layers == list(range(3, 61)) and not log_lines


@pytest.mark.parametrize(
    "setting",
    [{"scoring_func": "softmax"}, {"topk_method": "greedy"}, {"moe_layer_freq": 2}, {"num_key_value_heads": 2}],
)
@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe_lite"])
def test_other_settings_are_refused_by_name(name, setting):
    with pytest.raises(UserError, match=f"the setting {next(iter(setting))}="):
        read_architecture({"model_type": name} | setting, "m")


@pytest.mark.parametrize("name", ["deepseek_v3", *(pytest.param(x, marks=EXHAUSTIVE) for x in list(PUBLISHED)[1:])])
def test_fp8_files_with_a_prediction_layer_export_with_the_same_names(zoo, tmp_path, log_lines, name):
    plain = tensors_of(zoo(name))
    extra = "mtp.layers.0." if name == "qwen3_next" else "model.layers.2."
    plain |= {x.replace("model.layers.1.", extra): plain[x] + 1 for x in plain if x.startswith("model.layers.1.")}
    assert any(".experts.7.down_proj" in tensor for tensor in plain)
    stored = dict(plain)
    for tensor in [x for x in plain if "proj" in x and x.endswith(".weight")]:
        stored[tensor] = (plain[tensor] * 4).to(torch.float8_e4m3fn)
        stored[f"{tensor}_scale_inv"] = torch.full([-(-size // 16) for size in plain[tensor].shape], 0.25)
        plain[tensor] = stored[tensor].float() / 4
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    model, _ = load(rewritten(zoo(name), tmp_path / "m", stored, quantization_config=fp8, **PUBLISHED[name]))
    torch.testing.assert_close(tensors_of(write_export(model, tmp_path)), plain, atol=0, rtol=0, check_dtype=False)
    assert not any("no effect" in line for line in log_lines)


def test_a_shorter_critics_config_lists_only_its_layers(zoo):
    files = description_files(open_model(config.Critic(zoo("glm4_moe_lite"), num_layers=1)), is_classifier=True)
    assert json.loads(files["config.json"])["mlp_layer_types"] == ["dense"]


def test_hoppers_paged_kernel_is_passed_over_for_a_published_latent():
    with pytest.raises(UserError, match="needs a layer whose cache has heads of at most 256"):
        choose_paged("hopper", [PagedUse(20, 576, None, True)], jnp.bfloat16, Context.on_devices())


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("axes", [("expert", "tensor"), ("sequence",)], ids=" and ".join)
def test_heads_experts_and_sequences_split_over_devices(zoo, tmp_path, name, axes):
    check_against_transformers(zoo(name), tmp_path, mesh=config.Mesh(**dict.fromkeys(axes, 2)))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe_lite"])
def test_distillation_lowers_for_a_tpu_with_the_kernels_at_the_published_widths(tmp_path, name):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": name, "num_hidden_layers": 4, "n_routed_experts": 16})
    )
    rollout = config.Rollout(8, max_prompt_tokens=128, max_new_tokens=128)
    models = {"actor": config.Model(tmp_path, lora=config.LoRA(), quantize="int8"), "teacher": str(tmp_path)}
    settings = config.Distill("none", data=[config.Source("absent.jsonl")], rollout=rollout, **models)
    with planned(settings, jax.devices(), 95 << 30, TPU) as trainer:
        wanted = [program for program in trainer.programs if program.name in ("prefill", "decode", "actor gradient")]
        texts = {program.name: program.trace().lower(lowering_platforms=("tpu",)).as_text() for program in wanted}
    assert "splash_mqa_dkv" in texts["actor gradient"]
    assert all('kernel_name = "paged_attention"' in texts[program] for program in ("prefill", "decode"))

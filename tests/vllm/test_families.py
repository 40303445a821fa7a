"""Servers that the run starts, for the families whose tensors vLLM names or holds in a way of its own."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.engines.vllm import links
from tests.harness import load, pair_rows, write_export
from tests.tiny import make_tokenizer, read_jsonl, write_jsonl
from tests.vllm.helpers import BOLD, FIT, assert_private, attached, model, running, up, vllm_config, without_repeats

_HYBRID = {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_HYBRID |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}}
# vLLM reads each of these from gpt-oss's config, and takes the real models' swiglu_limit for granted.
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_GPT_OSS = {"head_dim": 64, "hidden_size": 64, "intermediate_size": 64, "swiglu_limit": 7.0, "rope_parameters": _YARN}
_MISTRAL3 = {"head_dim": 32, "rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}
# vLLM's kernel for a CPU takes only the published latent, and it reads the last three from the published configs.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"moe_intermediate_size": 32, "rms_norm_eps": 1e-6}
_LATENT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "first_k_dense_replace": 1}
# With plain RoPE, its CPU build turns the rotary key wrongly, as that is a slice of a wider tensor.
_GLM_LATENT = _LATENT | {
    "rope_parameters": _YARN | {"truncate": True},
    "rope_interleave": True,
    "attention_bias": False,
}
pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


@pytest.mark.parametrize("family", ["gemma2", "gpt2 with LoRA", "internlm2", "llama on vLLM's Transformers back end"])
@pytest.mark.exhaustive
def test_weights_arrive_layer_by_layer(zoo, tmp_path, monkeypatch, vllm_python, internlm2, family):
    monkeypatch.setattr(links.FileLink, "piece_bytes", 1)
    path, options, engine = {
        "gemma2": lambda: (zoo("gemma2", head_dim=32), {}, {}),
        "gpt2": lambda: (zoo("gpt2", n_head=1), {"lora": config.LoRA(4)}, {"data_parallel": 2}),
        "internlm2": lambda: (internlm2, {"trust_remote_code": True}, {"transfer": "files"}),
        # From 0.35 on, vLLM runs Llama and Qwen2 this way.
        "llama": lambda: (model(zoo, tied=True), {}, {"arguments": ["--model-impl", "transformers"]}),
    }[family.split()[0]]()
    actor = config.Model(path, optimizer=BOLD, **options)
    jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python, **engine), actor=actor))
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(line["sampler/logprob_gap"] < 1e-3 for line in lines) and abs(lines[-1]["kl/mean"]) > 0.1


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("qwen3_moe", {"head_dim": 32, "moe_intermediate_size": 32}, "float32"),
        ("gpt_oss", _GPT_OSS, "float32"),
        ("deepseek_v3", _LATENT, "float32"),
        ("glm4_moe_lite", _GLM_LATENT, "float32"),
        ("qwen3_next", _HYBRID | {"rope_parameters": None, "moe_intermediate_size": 32}, "bfloat16"),
        ("wrapped_mistral3", _MISTRAL3, "float32"),
        ("wrapped_qwen3_5", _HYBRID, "bfloat16"),
    ],
)
@pytest.mark.exhaustive
def test_experts_hybrids_and_models_with_a_vision_tower_are_served_and_synced(
    zoo, tmp_path, log_lines, vllm_python, name, sizes, dtype
):
    """The server starts from an export."""
    actor = config.Model(write_export(load(zoo(name, **sizes))[0], tmp_path), optimizer=BOLD, dtype=dtype)
    jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python), actor=actor))
    assert not any("did not reload" in line or "failed its test" in line for line in log_lines)
    lines, bound = read_jsonl(tmp_path / "run/metrics.jsonl"), 1e-3 if dtype == "float32" else 0.03
    assert all(line["sampler/logprob_gap"] < bound for line in lines) and abs(lines[-1]["kl/mean"]) > 0.1


def assert_takes_turns(stage, routes):
    """After step 1 of a run with `sleep` and held-out rows. A CPU build frees nothing, and does all the rest."""
    [server] = stage.collector.engine.fleet.servers
    assert server.call("GET", "/is_sleeping")["is_sleeping"]
    routes.clear()
    stage.evaluate(1)
    label, sleep, sample = "/update_weight_version", "/sleep?level=1", "/v1/completions"
    synced = [label, "/wake_up?tags=weights", "/collective_rpc", "/wake_up", label, sample, sleep]
    assert without_repeats(routes) == synced
    routes.clear()
    assert stage.step(2).metrics["sampler/logprob_gap"] < 0.05
    assert without_repeats(routes) == ["/wake_up", sample, sleep]  # It has these weights already.
    assert server.call("GET", "/is_sleeping")["is_sleeping"]


def test_a_managed_server_is_private_sleeps_keeps_float32_logits_and_heeds_stop_strings_and_another_is_told_to(
    zoo, tmp_path, vllm_python, serve, log_lines, routes, monkeypatch
):
    def on_bfloat16_grid(server):
        """Whether the gaps between the likeliest tokens' logits are those of numbers with 8 bits."""
        request = {"prompt": [1, 70, 80], "max_tokens": 1, "temperature": 1.0, "logprobs": 5}
        [choice] = server.call("POST", "/v1/completions", request | {"return_tokens_as_token_ids": True})["choices"]
        best = np.sort(list(choice["logprobs"]["top_logprobs"][0].values()))[-5:]
        steps = np.diff(best) * 2**8  # These logits are above 0.5.
        return np.abs(steps - steps.round()).max() < 0.01

    def heeds_stop_strings(server):
        request = {"prompt": [1, 70, 80], "max_tokens": 30, "ignore_eos": True, "seed": 0, "stop": list("aeos")}
        return server.call("POST", "/v1/completions", request)["choices"][0]["finish_reason"] == "stop"

    too_long_for_a_socket = tmp_path / ("long" * 30)
    too_long_for_a_socket.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long_for_a_socket))
    actor = config.Model(model(zoo), optimizer=BOLD, dtype="bfloat16")
    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(2)))]
    options = {"actor": actor, "rollout": {"stop": ["e"]}, "eval_data": held_out}
    settings = vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python, sleep=True), **options)
    rounding = serve(actor.path, f"{FIT} --dtype bfloat16 --skip-tokenizer-init")
    with running(settings) as stage:
        assert stage.step(1).metrics["sampler/probe_gap"] < 0.05
        [managed] = stage.collector.engine.fleet.servers
        assert_private(managed)
        assert_takes_turns(stage, routes)
        managed.resume()
        assert not on_bfloat16_grid(managed) and heeds_stop_strings(managed)
    assert not any("Start it" in line for line in log_lines)
    with running(replace(settings, rollout=replace(settings.rollout, engine=attached(up(rounding))))):
        assert on_bfloat16_grid(rounding) and any("--hf-overrides" in line for line in log_lines)
        assert not heeds_stop_strings(rounding) and any("without --skip-tokenizer-init" in line for line in log_lines)
    rounding.stop()


@pytest.mark.exhaustive
def test_a_mistral_folder_loads_beside_the_mistral_common_that_vllm_brings(zoo, tmp_path, vllm_python):
    folder = shutil.copytree(zoo("mistral"), tmp_path / "mistral")
    script = """
import pathlib, shutil, sys, mistral_common, transformers
from jaxrlhf.data.tokenizer import Tokenizer
real = pathlib.Path(mistral_common.__file__).with_name("data") / "tekken_240718.json"
shutil.copy(real, f"{sys.argv[1]}/tekken.json")
assert type(transformers.AutoTokenizer.from_pretrained(sys.argv[1])).__name__ == "MistralCommonBackend"
print(Tokenizer.load(sys.argv[1]).encode_with_spans("red cat")[0])
"""
    found = subprocess.check_output([vllm_python, "-c", script, folder], cwd=Path(__file__).parents[2], text=True)
    assert json.loads(found) == make_tokenizer().encode("red cat", add_special_tokens=False)

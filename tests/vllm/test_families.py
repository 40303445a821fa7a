"""Servers that the run starts, for the families whose tensors vLLM names or holds in a way of its own."""

import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.rollout.vllm import transfer
from tests.tiny import read_jsonl
from tests.vllm.helpers import BOLD, model, vllm_config

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


@pytest.mark.parametrize("family", ["gemma2", "gpt2 with LoRA", "internlm2", "llama on vLLM's Transformers back end"])
def test_weights_arrive_layer_by_layer(zoo, tmp_path, monkeypatch, vllm_python, internlm2, family):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1)
    path, options, engine = {
        "gemma2": lambda: (zoo("gemma2", head_dim=32), {}, {}),
        "gpt2": lambda: (zoo("gpt2", n_head=1), {"lora": config.LoRA(4)}, {"data_parallel": 2}),
        "internlm2": lambda: (internlm2, {"trust_remote_code": True}, {}),
        # From 0.35 on, vLLM runs Llama and Qwen2 this way.
        "llama": lambda: (model(zoo, tied=True), {}, {"arguments": ["--model-impl", "transformers"]}),
    }[family.split()[0]]()
    actor = config.Model(path, optimizer=BOLD, **options)
    jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python, **engine), actor=actor))
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(line["sampler/logprob_gap"] < 1e-3 for line in lines) and abs(lines[-1]["kl/mean"]) > 0.1

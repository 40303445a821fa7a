"""Adapters on routed experts reach a server that the run starts."""

import pytest

import jaxrlhf
from jaxrlhf import config
from tests.harness import load, write_export
from tests.vllm.helpers import BOLD, vllm_config

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive, pytest.mark.usefixtures("few_devices")]


def test_adapters_on_the_experts_of_a_quantised_base_arrive_merged(zoo, tmp_path, vllm_python):
    """Nothing else trains, so a server that left them out would stay at the reference."""
    base = write_export(load(zoo("qwen3_moe", head_dim=32, moe_intermediate_size=32))[0], tmp_path)
    actor = config.Model(base, optimizer=BOLD, lora=config.LoRA(4, targets=[]), quantize="int8")
    jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python), actor=actor))
    lines = jaxrlhf.read_metrics(tmp_path / "run")
    assert all(line["sampler/logprob_gap"] < 1e-3 for line in lines)
    assert abs(lines[-1]["kl/mean"]) > 0.1

"""The run folder of each release opens whole. Never regenerate a fixture: it stands for what users have."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.commands.export import export_checkpoint
from tests.harness import odd_share, torch_logits
from tests.tiny import load_torch, read_jsonl

OPTIMIZER = config.Optimizer(3e-3, epsilon=1e-2)


def config_of_0_1(steps):
    return config.PPO(
        "run",
        steps=steps,
        actor=config.Model("model", optimizer=OPTIMIZER),
        critic=config.Critic(optimizer=OPTIMIZER, lora=config.LoRA(2)),
        data=[config.Source("prompts.jsonl")],
        rewards=[config.RewardFunction(odd_share)],
        rollout=config.Rollout(4, max_new_tokens=4),
        kl=config.KL(0.1, target=0.01, horizon=20),
        normalize_rewards=True,
        checkpoint=config.Checkpoint(keep=1),
    )


def config_of_0_2(steps):
    """Its model is a hybrid with experts, and its checkpoint holds unfinished completions."""
    return config.GRPO(
        "run",
        steps=steps,
        actor=config.Model("model", optimizer=OPTIMIZER),
        data="prompts.jsonl",
        rewards=odd_share,
        rollout=config.Rollout(2, samples_per_prompt=2, max_new_tokens=6, stop_token_ids=[*range(64)], extra_prompts=2),
        kl=config.KL(0.0),
        checkpoint=config.Checkpoint(keep=1),
    )


def assert_opens_whole(fixture, settings):
    """The fixture stopped after step 2, and its release went on to the expected step 4."""
    with tarfile.open(Path(__file__).parent / fixture) as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())
    export_checkpoint("run", "exported", step=2)
    np.testing.assert_allclose(torch_logits(load_torch("exported"), [1, 7, 9])[-1], expected["logits"], atol=1e-5)
    jaxrlhf.run(settings)
    for found, line in zip(read_jsonl(Path("run/metrics.jsonl")), expected["metrics"], strict=True):
        assert {name: found[name] for name in line} == pytest.approx(line, rel=1e-3, abs=1e-5)


def test_a_run_folder_of_0_1_opens_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_opens_whole("format_1.tar.gz", config_of_0_1(steps=4))
    export_checkpoint("run", "critic", role="critic", base_path="model")
    assert load_torch("critic", "score").score.weight.any()


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
def test_a_run_folder_of_0_2_opens_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_opens_whole("format_1_of_0_2.tar.gz", config_of_0_2(steps=4))

"""The run folder of each release opens whole. Never regenerate a fixture: it stands for what users have."""

import contextlib
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.storage.run_folder import RunFolder
from tests.harness import odd_share, torch_logits
from tests.runtime.releases import OPTIMIZER, config_of_0_1
from tests.tiny import load_torch, read_jsonl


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


def config_of_0_3(steps):
    """Its checkpoint has a mix's positions, resting prompts, unfinished groups, Muon's state and a moved reference."""
    return config.GRPO(
        "run",
        steps=steps,
        actor=config.Model("model", optimizer=replace(OPTIMIZER, algorithm="muon")),
        data=[
            config.Source("prompts.jsonl", label="short", max_new_tokens=2),
            config.Source("prompts.jsonl", label="long", weight=2),
        ],
        rewards=odd_share,
        rollout=config.Rollout(3, samples_per_prompt=2, max_new_tokens=6, stop_token_ids=[*range(64)], extra_prompts=2),
        curriculum=config.Curriculum(solved_at=0.5, rest=3),
        kl=config.KL(0.1, reference_ema=0.5),
        checkpoint=config.Checkpoint(keep=1),
    )


def loop_of_0_3(steps):
    model = config.Model("model", optimizer=OPTIMIZER, lora=config.LoRA(2, train_embeddings=False))
    with contextlib.closing(jaxrlhf.Policy(model, "loop", max_tokens=64, microbatch_tokens=64)) as policy:
        while policy.step < steps:
            episodes = policy.sample(["red cat", "a blue bird"], samples=2, max_new_tokens=4)
            metrics = policy.forward_backward(episodes, odd_share([episode.completion_ids for episode in episodes]))
            policy.log(metrics | policy.optim_step())
        policy.save()


def config_of_former_defaults():
    """Its release took a rate of 1e-5, 4 steps by `epochs`, no truncation correction and the actor's stop token."""
    return config.Distill(
        "run",
        steps=100,
        epochs=1,
        actor="model",
        teacher="teacher",
        data="prompts.jsonl",
        rewards=odd_share,
        rollout=config.Rollout(3, max_new_tokens=5, top_k=40),
        checkpoint=config.Checkpoint(keep=1),
    )


def stop_after(last):
    def stop(step):
        if step == last:
            raise KeyError(step)

    return stop


def unpack(fixture):
    with tarfile.open(Path(__file__).parent / fixture) as archive:
        archive.extractall(filter="data")


def assert_opens_whole(settings):
    """The fixture stopped after step 2, and its release went on to the expected step 4."""
    expected = json.loads(Path("expected.json").read_text())
    export_checkpoint("run", "exported", step=2)
    np.testing.assert_allclose(torch_logits(load_torch("exported"), [1, 7, 9])[-1], expected["logits"], atol=1e-5)
    jaxrlhf.run(settings)
    assert_as_expected("run")


def assert_as_expected(run_dir):
    expected = json.loads(Path("expected.json").read_text())
    assert not [entry for entry in RunFolder(run_dir).require_record()["changes"] if "forked" not in entry["change"]]
    for found, line in zip(read_jsonl(Path(run_dir, "metrics.jsonl")), expected["metrics"], strict=True):
        assert {name: found[name] for name in line} == pytest.approx(line, rel=1e-3, abs=1e-5)


def test_a_run_folder_of_0_1_opens_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("format_1.tar.gz")
    assert_opens_whole(config_of_0_1(steps=4))
    export_checkpoint("run", "critic", role="critic", base_path="model")
    assert load_torch("critic", "score").score.weight.any()


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(("release", "config_of"), [("0_2", config_of_0_2), ("0_3", config_of_0_3)])
def test_a_run_folder_of_a_later_release_opens_whole(tmp_path, monkeypatch, release, config_of):
    monkeypatch.chdir(tmp_path)
    unpack(f"format_1_of_{release}.tar.gz")
    assert_opens_whole(config_of(steps=4))


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
def test_the_folder_of_an_own_loop_of_0_3_opens_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("format_1_of_0_3.tar.gz")
    before = jaxrlhf.read_metrics("loop")
    loop_of_0_3(steps=4)
    after = jaxrlhf.read_metrics("loop")
    assert after[:2] == before  # With their times, so it has not started again.
    expected = json.loads(Path("expected.json").read_text())["loop_grad_norms"]
    assert [line["grad_norm"] for line in after] == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.slow
def test_a_run_keeps_the_defaults_of_its_release_through_a_fork_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("former_defaults.tar.gz")
    settings = replace(config_of_former_defaults(), run_dir="fork")
    with pytest.raises(KeyError):
        jaxrlhf.run(settings, fork="run", callbacks=[stop_after(3)])
    jaxrlhf.run(settings)  # By now the record is this version's.
    assert_as_expected("fork")
    assert jaxrlhf.read_metrics("fork")[-1]["actor/learning_rate"] == 1e-5

"""Whole GRPO steps through each platform's kernels, in their interpreters, against PyTorch."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxrlhf import config
from tests.harness import OPTIMIZER, online_config, phrases
from tests.platforms.rounding import BFLOAT16_TOLERANCE, relative_error
from tests.stages.following import TOLERANCE, run_plain, worst_distance
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch

HOPPER_PYTHON = os.environ.get("JAXRLHF_TEST_HOPPER_PYTHON")
ON_HOPPER = [pytest.mark.compiler, pytest.mark.skipif(not HOPPER_PYTHON, reason="scripts/test_compilers.sh runs it")]
PLATFORMS = [pytest.param("tpu", marks=pytest.mark.slow), pytest.param("hopper", marks=ON_HOPPER)]
KERNELS = {"tpu": ("splash", "megablox"), "hopper": ("hopper", "hopper")}


def step(platform, zoo, folder, path, *, mesh=None, rollout=None, model=None, **options):
    """The config, and what `run_ours` gives. Kernels that are asked for by name either run or stop the run."""
    attention, experts = KERNELS[platform]
    actor = config.Model(path, optimizer=OPTIMIZER, **{"attention": attention, "experts": experts} | (model or {}))
    sizes = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 4, "max_prompt_tokens": 100}
    rollout = sizes | {"engine": config.JaxSampler(attention=platform)} | (rollout or {})
    options |= {"actor": actor, "mesh": mesh or config.Mesh(fsdp=1), "kl": config.KL(0), "advantage": "reinforce++"}
    settings = online_config(config.GRPO, zoo, folder, steps=1, rollout=rollout, **options)
    (file := folder / "step.pickle").write_bytes(pickle.dumps(settings))
    devices = settings.mesh.fsdp * settings.mesh.expert * settings.mesh.tensor
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    if platform == "hopper":  # Its JAX does not know the flags of ours.
        environment["XLA_FLAGS"] = ""
    python = HOPPER_PYTHON if platform == "hopper" else sys.executable
    command = [python, "-m", "tests.kernels.interpreted", file]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=600)
    return settings, *pickle.loads(file.read_bytes())[:2]


def assert_matches_pytorch(settings, gradients, steps, tolerance=TOLERANCE):
    theirs = load_torch(settings.actor.path)
    for line in steps[0][0].samples:
        expected = policy_of(theirs, line["prompt_ids"], line["completion_ids"])[0].detach()
        np.testing.assert_allclose(line["logprobs"], expected, atol=tolerance)
    assert worst_distance(gradients, run_plain(settings, steps)) < tolerance


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_real_model(platform, zoo, tmp_path):
    data = [{"text": "The capital of France is"}, {"text": "Once upon a time there was"}]
    options = {"rollout": {"max_new_tokens": 3, "stop_token_ids": None}, "data": data}
    assert_matches_pytorch(*step(platform, zoo, tmp_path, "distilbert/distilgpt2", **options))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_windows_and_soft_caps_over_several_pages_with_the_heads_split(platform, zoo, tmp_path):
    data = [{"text": " ".join(["red cat"] * 22 + [text])} for text in phrases(2)]
    mesh = config.Mesh(fsdp=1, tensor=2)
    settings, gradients, steps = step(platform, zoo, tmp_path, zoo("gemma2"), mesh=mesh, data=data)
    assert all(len(line["prompt_ids"]) > 65 for line in steps[0][0].samples)
    assert_matches_pytorch(settings, gradients, steps)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_sinks_and_experts(platform, zoo, tmp_path):
    assert_matches_pytorch(*step(platform, zoo, tmp_path, zoo("gpt_oss", hidden_size=64, intermediate_size=64)))


@pytest.mark.parametrize("platform", PLATFORMS[1:])
def test_experts_in_bfloat16(platform, zoo, tmp_path):
    """Each token takes all experts, as rounding would change a choice among them."""
    folder = zoo("gpt_oss", hidden_size=64, intermediate_size=64, num_local_experts=3, num_experts_per_tok=3)
    settings, gradients, steps = step(platform, zoo, tmp_path, folder, model={"dtype": "bfloat16"})
    assert steps[0][0].metrics["sampler/logprob_gap"] < 0.05
    assert 2**-10 < relative_error(gradients, run_plain(settings, steps)) < BFLOAT16_TOLERANCE

"""A whole PPO step with an accelerator's shapes, sizing and precision, on a CPU, against PyTorch in float32."""

from dataclasses import replace

import pytest

from jaxrlhf import config
from jaxrlhf.runtime import context
from jaxrlhf.runtime.platform import PLAIN_GPU, TPU
from jaxrlhf.training.loop import make_trainer
from tests.harness import OPTIMIZER, online_config
from tests.marks import exhaustive
from tests.platforms.rounding import BFLOAT16_TOLERANCE, relative_error
from tests.stages.following import run_ours, run_plain, worst_distance

pytestmark = pytest.mark.usefixtures("few_devices")
PLATFORMS = {"gpu": PLAIN_GPU, "tpu": replace(TPU, kernels=("splash",), interprets_pallas=True)}


@pytest.fixture
def settings(zoo, tmp_path, monkeypatch, platform):
    monkeypatch.setattr(context, "platform_of", lambda device: PLATFORMS[platform])
    models = {
        "actor": config.Model(zoo(), optimizer=OPTIMIZER),
        "reference": config.Model(zoo(seed=2)),
        "mesh": config.Mesh(fsdp=2, tensor=2),
    }
    rollout = {"prompts_per_step": 10, "samples_per_prompt": 8, "max_new_tokens": 12, "temperature": 0.8}
    return online_config(config.PPO, zoo, tmp_path, steps=1, rollout=rollout, microbatch_tokens=128, **models)


@pytest.mark.parametrize("platform", ["gpu", pytest.param("tpu", marks=pytest.mark.slow)])
def test_a_ppo_step_in_bfloat16(settings, platform):
    stage = make_trainer(settings, context.Context.on_devices(settings.mesh, settings.microbatch_tokens))
    compute = stage.actor.model.network.compute
    assert (str(compute.dtype), compute.attention) == ("bfloat16", {"gpu": "plain", "tpu": "splash"}[platform])
    assert stage.shape.sizes == [128]

    gradients, steps, _ = run_ours(settings)
    assert sum(len(line["completion_ids"]) for line in steps[0][0].samples) > 2 * 128  # Over several microbatches.
    error = relative_error(gradients, run_plain(settings, steps))
    assert 2**-10 < error < BFLOAT16_TOLERANCE
    assert relative_error(gradients, run_plain(replace(settings, gae_lambda=0.9), steps)) > BFLOAT16_TOLERANCE


@pytest.mark.parametrize("platform", [*exhaustive("gpu"), "tpu"])
@pytest.mark.slow
def test_in_float32_the_same_shapes_meet_the_tight_tolerance(settings):
    roles = {role: replace(getattr(settings, role), dtype="float32") for role in ("actor", "critic", "reference")}
    gradients, steps, _ = run_ours(settings := replace(settings, **roles))
    assert worst_distance(gradients, run_plain(settings, steps)) < 1e-4

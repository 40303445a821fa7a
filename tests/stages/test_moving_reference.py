"""`KL.reference_ema`, against worked values and PyTorch."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.commands.evaluation import evaluate_stage
from jaxrlhf.commands.planning.memory import resident_bytes
from jaxrlhf.errors import UserError
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.harness import OPTIMIZER, online_config, run_ours, start, untimed
from tests.stages.following import TOLERANCE, worst_distance
from tests.stages.plain_torch import PlainOnline

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize("lora", [None, config.LoRA(2)])
def test_changes_too_small_for_bfloat16_add_up_and_are_planned_for(zoo, tmp_path, lora):
    actor = config.Model(zoo(), dtype="bfloat16", lora=lora)
    settings = online_config(config.GRPO, zoo, tmp_path, actor=actor, kl=config.KL(reference_ema=0.99))
    stage = make_trainer(settings, Context.on_devices())
    train_state = stage.train_states["actor"]
    train_state.load(0, None)
    initial = jax.tree.map(np.array, train_state.arrays["weights"])
    train_state.model.weights |= {name: weight + 1e-3 for name, weight in initial.items()}
    for _ in range(100):
        stage.reference.model.follow()
    for name, weight in stage.reference.model.weights.items():
        if name in initial:
            np.testing.assert_allclose(weight - initial[name], 1e-3 * (1 - 0.99**100), rtol=0.01)
        else:
            assert weight is train_state.model.weights[name]
    assert resident_bytes(stage)["reference weights"] == sum(weight.nbytes for weight in initial.values())


@pytest.mark.slow
def test_it_moves_once_a_step_and_gives_the_kl_of_the_averaged_model(zoo, tmp_path):
    actor = config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=0.02))
    kl = config.KL(0.5, reference_ema=0.75)
    settings = online_config(config.GRPO, zoo, tmp_path, actor=actor, kl=kl, update_epochs=2, steps=3)
    gradients, steps, _ = run_ours(settings)
    plain = PlainOnline(settings)
    for step, (outcome, minibatches, _) in enumerate(steps, 1):
        plain.step(step, outcome.samples, minibatches)
        assert outcome.metrics["kl/mean"] == pytest.approx(plain.kl, abs=1e-3)
        with torch.no_grad():
            for average, weight in zip(plain.reference.parameters(), plain.actor.model.parameters(), strict=True):
                average.copy_(0.75 * average + 0.25 * weight)
    assert abs(plain.kl) > 0.1 and worst_distance(gradients, plain) < TOLERANCE


@pytest.mark.slow
def test_a_resume_with_lora_is_exact_and_cannot_drop_the_average(zoo, tmp_path):
    actor = config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=0.02), lora=config.LoRA(2))
    options = {"kl": config.KL(reference_ema=0.5), "steps": 3, "checkpoint": config.Checkpoint(1), "eval_fraction": 0.2}
    settings = online_config(config.GRPO, zoo, tmp_path, actor=actor, **options)
    export = jaxrlhf.run(settings)
    unbroken = untimed(jaxrlhf.read_metrics(settings.run_dir))
    assert abs(unbroken[0]["kl/mean"]) < 1e-5 < abs(unbroken[2]["kl/mean"])
    shutil.rmtree(tmp_path / "run/checkpoints/3")
    shutil.rmtree(export)
    jaxrlhf.run(settings)
    assert untimed(jaxrlhf.read_metrics(settings.run_dir)) == unbroken
    with pytest.raises(UserError, match=r"kl\.reference_ema was set and is None"):
        jaxrlhf.run(replace(settings, steps=4, kl=config.KL()), allow_changes=True)
    assert evaluate_stage(settings, None, None)["eval/kl"] == pytest.approx(0, abs=1e-5)
    assert abs(evaluate_stage(settings, str(export), None)["eval/kl"]) > 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_it_stays_where_it_is_in_a_step_that_is_not_finite(zoo, tmp_path):
    scores = [list(range(5)), [1e39, 0, 1, 2, 3]]
    rewards = [config.RewardFunction(lambda prompts: scores.pop(0))]
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, rewards=rewards, kl=config.KL(reference_ema=0.5)))
    stage.step(1)
    before = jax.tree.map(np.array, stage.actor.train_state.arrays)
    stage.step(2)
    assert stage.actor.train_state.skipped_updates == 1
    jax.tree.map(np.testing.assert_array_equal, stage.actor.train_state.arrays, before)


def test_it_is_refused_beside_another_reference_and_without_kl():
    common = {"actor": "model", "data": "rows.jsonl", "rewards": len}
    with pytest.raises(UserError, match="Leave `reference` out"):
        config.GRPO("run", reference="other", kl=config.KL(reference_ema=0.9), **common)
    with pytest.raises(UserError, match=r"Set kl\.coef above 0"):
        config.GRPO("run", kl=config.KL(0, reference_ema=0.9), **common)

"""Checkpoints and resuming, within one process."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import Interrupted, RunError, UserError, config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.runtime.context import Context
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.loop import make_trainer
from tests.harness import (
    assert_same_run,
    files_of,
    odd_share,
    offline_config,
    online_config,
    pair_rows,
    phrases,
)
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.slow
def test_a_resume_after_every_step_gives_the_unbroken_run(zoo, tmp_path):
    settings = offline_config(config.SFT, zoo, tmp_path, epochs=3)
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "unbroken"))
    for step in range(1, 10):
        jaxrlhf.run(replace(settings, steps=step))
    assert [line["step"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == list(range(1, 10))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["8", "9"]


@pytest.mark.slow
def test_twenty_ragged_ppo_steps_compile_once_and_survive_a_signal_and_a_failing_reward(zoo, tmp_path):
    trouble = {}

    def reward(completion_ids, step):
        if len(completion_ids) != 3 and (action := trouble.get(step)):
            action()
        return odd_share(completion_ids)

    held_out = write_jsonl(tmp_path / "held_out.jsonl", [{"text": text} for text in phrases(3, seed=9, longest=9)])
    settings = online_config(
        config.PPO,
        zoo,
        tmp_path,
        steps=20,
        rewards=[config.RewardFunction(reward), config.RewardModel(zoo(head="score"))],
        eval_data=[config.Source(held_out)],
        eval_every=4,
        kl=config.KL(0.1, target=0.01, horizon=20),
        normalize_rewards=True,
        minibatches=2,
        microbatch_tokens=24,
        checkpoint=config.Checkpoint(5, keep=1, keep_best=True),
    )
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "unbroken"))
    trouble[8] = lambda: subprocess.run(f"kill -INT {os.getpid()}", shell=True)  # So this step's scores are in doubt.
    with pytest.raises(Interrupted, match="after step 7"):
        jaxrlhf.run(settings)
    trouble = {14: lambda: 1 / 0}
    with pytest.raises(RunError, match="reward raised ZeroDivisionError"):
        jaxrlhf.run(settings)
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 13
    assert Checkpoints.latest_step(RunFolder(settings.run_dir).checkpoints) == 13
    trouble = {}
    jaxrlhf.run(settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    unbroken, lines = (read_jsonl(tmp_path / run / "metrics.jsonl") for run in ("unbroken", "run"))
    assert [line["step"] for line in unbroken if line["perf/compilations"]] == [1]
    assert [line["step"] for line in lines if line["perf/compilations"]] == [1, 8, 14]
    assert len({line["kl/coef"] for line in lines}) > 5 and len({line["completion/length"] for line in lines}) > 5

    evaluated = {line["step"]: line for line in lines if "eval/reward" in line}
    rewards = [sample["reward"] for sample in read_jsonl(tmp_path / "run/evaluations/step_000020.jsonl")]
    assert list(evaluated) == [4, 8, 12, 16, 20] and lines[0]["initial/count"] == len(rewards) == 3
    assert abs(lines[0]["initial/kl"]) < 1e-5
    assert evaluated[20]["eval/reward"] == pytest.approx(np.mean(rewards))
    assert evaluated[20]["eval/reward_stderr"] == pytest.approx(np.std(rewards, ddof=1) / 3**0.5)
    best = max(evaluated, key=lambda step: evaluated[step]["eval/reward"])
    assert export_checkpoint(tmp_path / "run", tmp_path / "best", step="best") == best
    assert {int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()} == {best, 20}


@pytest.mark.slow
def test_the_best_checkpoint_outlives_later_ones(zoo, tmp_path):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pair_rows(10)]
    held_out = [config.Source(write_jsonl(tmp_path / "flipped.jsonl", flipped))]  # So that each step is worse.
    options = {"eval_data": held_out, "eval_every": 1, "checkpoint": config.Checkpoint(1, keep=1, keep_best=True)}
    settings = offline_config(config.RewardTraining, zoo, tmp_path, batch_size=10, steps=2, **options)
    jaxrlhf.run(settings), jaxrlhf.run(replace(settings, steps=4))
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["1", "4"]


def test_what_would_make_it_another_run_is_refused_and_nothing_is_overwritten(zoo, tmp_path, log_lines):
    settings = offline_config(config.SFT, zoo, tmp_path, steps=2)
    jaxrlhf.run(settings)
    before, longer = files_of(tmp_path / "run"), replace(settings, steps=3)
    other_data = [config.Source(write_jsonl(tmp_path / "other.jsonl", pair_rows(10)[::-1]))]
    for changed, message in (
        (replace(longer, data=other_data), "content of the data differs"),
        (replace(longer, model=replace(settings.model, path=zoo(seed=2))), "content of the model differs"),
        (replace(longer, batch_size=5, seed=1), "seed was 0 and is 1; batch_size was 4 and is 5"),
        (replace(settings, steps=1), "past the 1 steps"),
        (offline_config(config.DPO, zoo, tmp_path), "the stage was SFT and is DPO"),
    ):
        with pytest.raises(UserError, match=message):
            jaxrlhf.run(changed)
    with pytest.raises(UserError, match="does not fit this config"):
        jaxrlhf.run(replace(longer, model=replace(settings.model, lora=config.LoRA())), allow_changes=True)
    with RunFolder(settings.run_dir).locked(), pytest.raises(UserError, match="Another process"):
        jaxrlhf.run(longer)
    assert files_of(tmp_path / "run") == before

    log_lines.clear()
    jaxrlhf.run(settings)
    assert not any("Loading" in line for line in log_lines)
    moved = [config.Source(shutil.copy(settings.data[0].path, tmp_path / "moved.jsonl"))]
    jaxrlhf.run(replace(longer, data=moved))
    jaxrlhf.run(replace(settings, steps=4, data=other_data), allow_changes=True)
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 4

    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(UserError, match="finished run without checkpoints"):
        jaxrlhf.run(settings)

    record = json.loads((tmp_path / "run/config.json").read_text())
    (tmp_path / "run/config.json").write_text(json.dumps(record | {"format_version": 2}))
    for folder, message in ((tmp_path / "run", "has format 2"), (zoo(), "not the config.json of a jaxrlhf run")):
        with pytest.raises(UserError, match=message):
            jaxrlhf.run(replace(settings, run_dir=folder))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_saved_on_4x2_devices_goes_on_on_other_meshes(zoo, tmp_path):
    settings = offline_config(config.SFT, zoo, tmp_path, steps=1, mesh=config.Mesh(fsdp=4, tensor=2))
    jaxrlhf.run(settings)
    states, losses = [], []
    for number, mesh in enumerate((settings.mesh, config.Mesh(fsdp=2, tensor=4), config.Mesh(fsdp=2), config.Mesh())):
        copy = shutil.copytree(tmp_path / "run", tmp_path / f"copy{number}")
        shapes = {"actor": make_trainer(settings, Context.on_devices(mesh)).train_states["actor"].shapes}
        with Checkpoints(RunFolder(str(copy)).checkpoints) as checkpoints:
            states.append(checkpoints.restore_arrays(1, shapes))
        assert jax.tree.all(jax.tree.map(lambda array, shape: array.sharding == shape.sharding, states[-1], shapes))
        jax.tree.map(np.testing.assert_array_equal, states[-1], states[0])
        jaxrlhf.run(replace(settings, run_dir=copy, mesh=mesh, steps=3))
        losses.append([line["loss"] for line in read_jsonl(copy / "metrics.jsonl")])
    np.testing.assert_allclose(losses[1:], losses[:1] * 3, rtol=1e-5)

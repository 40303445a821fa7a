"""`Optimizer.algorithm`: Muon against PyTorch's, and a user's own optax transformation."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.commands.planning.memory import resident_bytes
from jaxrlhf.core.optimizers import make_schedule
from jaxrlhf.errors import UserError
from jaxrlhf.runtime.context import Context
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.loop import make_trainer
from tests.harness import offline_config
from tests.stages.helpers import odd_state

pytestmark = pytest.mark.usefixtures("few_devices")


def settings_with(optimizer, zoo, folder, name="llama", **settings):
    return offline_config(config.SFT, zoo, folder, model=config.Model(zoo(name), optimizer=optimizer), **settings)


def describe(settings):
    return make_trainer(settings, Context.on_devices(settings.mesh))


def loaded(settings):
    train_state = describe(settings).train_states["actor"]
    train_state.load(0, None)
    return train_state


def on_host(tree):
    return jax.tree.map(np.array, tree)


def random_gradients(train_state, seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=x.shape).astype(np.float32) for name, x in train_state.shapes["weights"].items()}


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 2 / 3, 1 / 3]),
        ({"schedule": "cosine", "decay_steps": 3}, [1, 0.75, 0.25, 0, 0]),
        ({"schedule": "cosine", "warmup_steps": 10}, [0.1, 0.2, 0.3, 0.4, 0.5]),
    ],
)
def test_schedules(options, shares):
    schedule = jax.jit(jax.vmap(make_schedule(config.Optimizer(**options), 5)))
    np.testing.assert_allclose(schedule(np.arange(1, 6)), shares, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", pytest.param("gpt_oss", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
@pytest.mark.slow
def test_muon_is_pytorchs_on_each_matrix_and_adamw_on_the_rest(zoo, tmp_path, name):
    optimizer = config.Optimizer(1e-2, algorithm="muon", weight_decay=0.5, max_grad_norm=None)
    train_state = loaded(settings_with(optimizer, zoo, tmp_path, name, mesh=config.Mesh(fsdp=2, expert=2)))
    before = on_host(train_state.arrays["weights"])
    theirs = {name: torch.tensor(weight) for name, weight in before.items()}
    layered = [name for name, weight in before.items() if train_state.model.network.described[name].layers]
    matrices = [name for name in layered if name.endswith(".weight") and "norm" not in name.split(".")[-2]]
    matrices = [name for name in matrices if "shared_gate" not in name]

    def parts(name, whole):
        return list(whole.view(-1, *whole.shape[-2:])) if name in matrices else [whole]

    parameters = {name: parts(name, weight) for name, weight in theirs.items()}
    muon = torch.optim.Muon(
        [part for name in matrices for part in parameters[name]], 1e-2, 0.5, adjust_lr_fn="match_rms_adamw"
    )
    others = [
        {"params": parameters[name], "weight_decay": 0.5 * train_state.model.network.described[name].decays}
        for name in theirs.keys() - matrices
    ]
    adamw = torch.optim.AdamW(others, 1e-2)
    for step in (1, 2, 3):
        gradients = random_gradients(train_state, step)
        for name, gradient in gradients.items():
            for part, own in zip(parameters[name], parts(name, torch.tensor(gradient)), strict=True):
                part.grad = own
        muon.step()
        adamw.step()
        train_state.update(gradients, step)

    assert train_state.arrays["momentum"].keys() == set(matrices) and any(before[name].ndim == 5 for name in matrices)
    for name, ours in on_host(train_state.arrays["weights"]).items():
        error = np.linalg.norm(ours - theirs[name].numpy()) / np.linalg.norm(ours - before[name])
        assert error < (0.03 if name in matrices else 1e-4), name  # PyTorch orthogonalises in bfloat16.


def test_a_function_gets_clipped_gradients_and_the_rate_of_the_step_whatever_the_count(zoo, tmp_path):
    optimizer = config.Optimizer(0.4, algorithm=optax.sgd, warmup_steps=4, max_grad_norm=2)
    train_state = loaded(settings_with(optimizer, zoo, tmp_path))
    before = on_host(train_state.arrays["weights"])
    gradients = random_gradients(train_state, 0)
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
    metrics = [train_state.update(dict(gradients), step) for step in (1, 1, 3)]
    assert [found["learning_rate"] for found in metrics] == pytest.approx([0.1, 0.1, 0.3])
    for name, weight in on_host(train_state.arrays["weights"]).items():
        np.testing.assert_allclose(weight, before[name] - 0.5 * 2 * gradients[name] / norm, atol=1e-6)


def test_an_update_that_is_not_finite_changes_nothing_though_the_gradient_is(zoo, tmp_path):
    def without_epsilon(schedule):
        return optax.adam(schedule, eps=0.0)

    train_state = loaded(settings_with(config.Optimizer(algorithm=without_epsilon), zoo, tmp_path))
    before = on_host(train_state.arrays)
    gradients = random_gradients(train_state, 0)
    gradients["norm.weight"] *= 0
    train_state.update(gradients, 1)
    assert train_state.skipped_updates == 1
    jax.tree.map(np.testing.assert_array_equal, on_host(train_state.arrays), before)


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param("muon", marks=pytest.mark.slow),
        pytest.param(odd_state, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_the_state_is_sharded_planned_and_resumed_on_any_mesh(zoo, tmp_path, algorithm):
    optimizer = config.Optimizer(1e-3, algorithm=algorithm)
    settings = settings_with(optimizer, zoo, tmp_path, steps=2, mesh=config.Mesh(fsdp=2))
    settings = replace(settings, checkpoint=config.Checkpoint(1))
    jaxrlhf.run(settings)

    def saved(run_dir, mesh):
        stage = describe(replace(settings, mesh=mesh))
        arrays, _ = Checkpoints(RunFolder(str(run_dir)).checkpoints).restore(
            2, {"actor": stage.train_states["actor"].shapes}
        )
        weights = arrays["actor"].pop("weights")
        state = jax.tree.leaves(arrays)
        planned = resident_bytes(stage)["model optimiser"]
        assert planned == sum(array.addressable_shards[0].data.nbytes for array in state)
        assert planned < 0.6 * sum(array.nbytes for array in state)
        return on_host([weights, state])

    unbroken = saved(tmp_path / "run", settings.mesh)
    jax.tree.map(np.testing.assert_array_equal, saved(tmp_path / "run", config.Mesh(fsdp=2, tensor=2)), unbroken)
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    shutil.rmtree(tmp_path / "run/export")
    jaxrlhf.run(settings)
    jax.tree.map(np.testing.assert_array_equal, saved(tmp_path / "run", settings.mesh), unbroken)

    other = replace(settings, steps=3, model=replace(settings.model, optimizer=config.Optimizer(1e-3)))
    message = "model.optimizer.algorithm was ('muon'|a function) and is 'adamw'.*Set it back"
    with pytest.raises(UserError, match=message):
        jaxrlhf.run(other, allow_changes=True)
    with pytest.raises(UserError, match=message):
        jaxrlhf.run(replace(other, run_dir=tmp_path / "fork"), fork=str(tmp_path / "run"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": optax.adam(1e-3)}, "must be 'adamw' or 'muon' or a function"),
        ({"algorithm": optax.lion, "weight_decay": 0.1}, "weight_decay is ignored if"),
        ({"algorithm": lambda schedule: None}, "model's optimizer.algorithm failed.*it returned None"),
        ({"algorithm": lambda: optax.sgd(1.0)}, "It must take a schedule"),
        ({"algorithm": optax.polyak_sgd}, "needs only gradients and weights.*'value'"),
    ],
)
def test_an_algorithm_that_cannot_work_is_refused_before_loading(zoo, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        describe(settings_with(config.Optimizer(**options), zoo, tmp_path))

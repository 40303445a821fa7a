"""`Optimizer.offload` and `remat="offload"` change where arrays lie, and nothing else.

A CPU tells the two memories apart between programs. What happens within them is tested with the GPU compiler.
"""

import contextlib
from dataclasses import replace

import jax
import numpy as np
import pytest
from etils import epath

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.host_memory import in_host_memory, to_device
from jaxrlhf.runtime.mesh import sharding
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.training.loop import make_trainer
from tests.harness import OPTIMIZER, distance, load, offline_config, online_config
from tests.models.comparisons import branching_pairs, gradients_of, tensors_of
from tests.stages.helpers import odd_state
from tests.tiny import read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
RARELY = [pytest.mark.slow, pytest.mark.exhaustive]


def offloading(model, offload=True):
    return replace(model, optimizer=replace(model.optimizer, offload=offload), remat="offload" if offload else None)


def places_of(train_state):
    """Of the weights, and of the optimiser's arrays other than its counts."""
    arrays = dict(train_state.arrays)
    parts = arrays.pop("weights"), arrays
    return [{array.sharding.memory_kind for array in jax.tree.leaves(part) if array.ndim} for part in parts]


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("adamw", "llama"),
        pytest.param("muon", "qwen3_moe_mixed", marks=RARELY),
        pytest.param(odd_state, "llama", marks=RARELY),
    ],
)
def test_the_state_stays_on_the_host_and_updates_are_the_same_and_a_bad_one_is_skipped(zoo, tmp_path, algorithm, name):
    def after_updates(offload):
        model = config.Model(zoo(name), optimizer=config.Optimizer(1e-2, algorithm=algorithm, offload=offload))
        settings = offline_config(config.SFT, zoo, tmp_path, model=model, mesh=config.Mesh(fsdp=2))
        train_state = make_trainer(settings, Context.on_devices(settings.mesh)).train_states["actor"]
        train_state.load(0, None)
        random, shapes = np.random.default_rng(0), train_state.shapes["weights"]
        for step, scale in enumerate([1, np.nan, 1e-3], 1):
            assert places_of(train_state) == [{"device"}, {"pinned_host" if offload else "device"}]
            train_state.update({name: scale * random.normal(size=x.shape) for name, x in shapes.items()}, step)
        assert train_state.skipped_updates == 1
        return jax.device_get(train_state.arrays)

    for ours, expected in zip(*map(jax.tree.leaves, (after_updates(True), after_updates(False))), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-6 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("qwen3_5_deep", marks=RARELY),
        pytest.param("gemma4", marks=RARELY),
        pytest.param("qwen3_moe_mixed", marks=RARELY),
    ],
)
def test_offloaded_activations_give_the_same_gradient_for_layers_of_several_kinds(zoo, name):
    ours, expected = (
        jax.device_get(gradients_of(*load(zoo(name), trained=True, remat=remat), branching_pairs())[0])
        for remat in ("offload", None)
    )
    assert distance(ours, expected) < 1e-5


def test_after_a_save_an_offloaded_array_can_be_donated(tmp_path):
    """A GPU refuses that while anything still reads the array in place. A CPU makes a copy, at another address."""
    on_host = in_host_memory(sharding(Context.on_devices().mesh, (), ()))
    update = jax.jit(lambda x: to_device(x) + 1, out_shardings=on_host, donate_argnums=0)
    state = update(jax.device_put(np.zeros((512, 512), np.float32), on_host))
    address = state.unsafe_buffer_pointer()
    with Checkpoints(epath.Path(tmp_path)) as checkpoints:
        checkpoints.save(1, {"state": state}, {})
        assert update(state).unsafe_buffer_pointer() == address


def assert_same_weights(one, other):
    ours, expected = ({name: x.numpy() for name, x in tensors_of(run / "export").items()} for run in (one, other))
    assert distance(ours, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_stage_resumes_with_offloading_turned_on_kept_and_turned_off(zoo, tmp_path):
    settings = online_config(config.PPO, zoo, tmp_path, steps=4)
    jaxrlhf.run(settings)
    for steps, offload in enumerate([False, True, True, False], 1):
        models = {"actor": offloading(settings.actor, offload), "critic": offloading(settings.critic, offload)}
        jaxrlhf.run(replace(settings, run_dir=tmp_path / "resumed", steps=steps, **models))
    assert_same_weights(tmp_path / "resumed", tmp_path / "run")
    ours, expected = (read_jsonl(tmp_path / run / "metrics.jsonl") for run in ("resumed", "run"))
    for name in ("actor/grad_norm", "critic/grad_norm"):
        assert [line[name] for line in ours] == pytest.approx([line[name] for line in expected], rel=1e-4)


@pytest.mark.slow
def test_a_policy_resumes_with_offloading_turned_off_and_on(zoo, tmp_path):
    chat = [{"role": "user", "content": "one two"}, {"role": "assistant", "content": "three"}]

    def train(run, steps, offload):
        model = offloading(config.Model(zoo(), optimizer=OPTIMIZER), offload)
        with contextlib.closing(jaxrlhf.Policy(model, tmp_path / run, max_tokens=32)) as policy:
            while policy.step < steps:
                policy.forward_backward([policy.encode(chat)], loss="cross_entropy")
                policy.optim_step()
            policy.export()

    train("unbroken", 3, False)
    for steps, offload in enumerate([True, False, True], 1):
        train("resumed", steps, offload)
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize(("text", "remat"), [("offload", "offload"), ("True", True), ("false", False), ("None", None)])
def test_remat_takes_its_word_and_flags_on_the_command_line(text, remat):
    settings = config.SFT("run", model="model", data="rows.jsonl")
    assert apply_overrides(settings, [f"--config.model.remat={text}"]).model.remat == remat

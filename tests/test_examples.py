"""The guides' files, at toy size."""

import dataclasses
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import jaxrlhf
from examples import agent, own_loss, trl_grpo_ported
from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from tests.commands import RECIPES, shrunk
from tests.tiny import load_torch, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"trl_grpo", *RECIPES}))
def test_an_example_trains(zoo, tmp_path, name):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(8)]
    )
    settings = shrunk(load_config(str(EXAMPLES / f"{name}.py")), zoo, rows)
    exported = jaxrlhf.run(dataclasses.replace(settings, run_dir=tmp_path / "run", steps=1))
    [line] = jaxrlhf.read_metrics(tmp_path / "run")
    assert line["actor/updates"] == settings.update_epochs and not line["reward/unscored"] + line["skipped_updates"]
    assert (exported / "model.safetensors").exists()


def test_the_trl_script_trains_and_its_port_has_its_settings(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = importlib.import_module("examples.trl_grpo")
    trainer, ours = script.get_trainer(zoo()), trl_grpo_ported.get_config()
    theirs, optimizer, rollout = trainer.args, ours.actor.optimizer, ours.rollout
    for our_value, their_value in [
        (trl_grpo_ported.ROWS, script.ROWS),
        (ours.steps, theirs.max_steps),
        (ours.update_epochs, theirs.num_iterations),
        ([reward.weight for reward in ours.rewards], theirs.reward_weights),
        ((ours.kl.coef, ours.kl.unbiased), (theirs.beta, theirs.use_bias_correction_kl)),
        ((optimizer.learning_rate, optimizer.schedule), (theirs.learning_rate, theirs.lr_scheduler_type)),
        ((optimizer.weight_decay, optimizer.max_grad_norm), (theirs.weight_decay, theirs.max_grad_norm)),
        (rollout.prompts_per_step * rollout.samples_per_prompt, theirs.generation_batch_size),
        ((rollout.samples_per_prompt, rollout.temperature), (theirs.num_generations, theirs.temperature)),
        (rollout.max_new_tokens, theirs.max_completion_length),
    ]:
        assert our_value == their_value
    theirs.max_steps = 1
    trainer.generation_config.eos_token_id = list(range(64))  # Completions of several lengths have several rewards.
    trainer.train()
    assert not torch.equal(trainer.model.lm_head.weight, load_torch(zoo()).lm_head.weight)


def test_the_examiner_takes_the_last_number():
    examiner = agent.Examiner()
    examiner.reset(product=15129)
    assert examiner.step({"content": "123 times 123 is 15,129."}) == jaxrlhf.Step(None, 1.0, done=True)
    assert not examiner.step({"content": "15129, or 15130"}).done


def test_the_own_objective_does_what_it_says():
    ranks = own_loss.by_rank(np.array([[0, 1e9, 1, np.nan], [2, 2, 2, 2]]))
    np.testing.assert_array_equal(ranks, [[-1, 1, 0, 0], [0, 0, 0, 0]])

    def loss(logprobs):
        blank = dict.fromkeys(jaxrlhf.LossInputs._fields, np.zeros(3))
        inputs = jaxrlhf.LossInputs(**blank | {"logprobs": logprobs, "advantages": np.array([3.0, -3.0, 3.0])})
        return own_loss.quadratic_trust_region(inputs).sum()

    np.testing.assert_allclose(jax.grad(loss)(np.log([1.2, 0.8, 1.0])), [0, 0, -3], atol=1e-5)


@pytest.mark.parametrize(("size", "tensor"), [("laptop", 1), ("gpus", 1), ("pod", 4)])
def test_each_size_loads(size, tensor, monkeypatch):
    monkeypatch.setenv("SIZE", size)
    settings = load_config(str(EXAMPLES / "scale_up.py"))
    assert isinstance(settings, config.GRPO) and settings.mesh.tensor == tensor and size in str(settings.run_dir)

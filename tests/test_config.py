import dataclasses
import functools
import operator
import pickle

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.config import peers
from jaxrlhf.config.loading import load_config
from jaxrlhf.storage.record import changes_between, make_record


def test_overrides_reach_into_lists_and_make_missing_parts():
    overrides = [
        "--config.data[0].path=007",
        "--config.actor.lora.rank=4",
        "--config.actor.optimizer.learning_rate=1e-4",
        "--config.rollout.stop_token_ids=[1, 2]",
        "--config.eval_data[0].path=a=b c.jsonl",
        "--config.kl=KL(0.1, target=6)",
        "--config.rewards[0].label=1",
        "--config.value_clip=None",
        "--config.normalize_rewards=true",
        *("--config.steps", "7"),
    ]
    found = load_config("ppo", overrides)
    assert (found.data[0].path, found.eval_data, found.steps) == ("007", (config.Source("a=b c.jsonl"),), 7)
    assert (found.actor.lora, found.actor.optimizer.learning_rate) == (config.LoRA(4), 1e-4)
    assert (found.rollout.stop_token_ids, found.kl, found.rewards[0].label) == ((1, 2), config.KL(0.1, target=6), 1)
    assert found.value_clip is None and found.normalize_rewards is True
    assert pickle.loads(pickle.dumps(found)) == found
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.steps = 8


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--config.stepz=3", "PPO has no field 'stepz'. Did you mean 'steps'"),
        ("--config.actor.optimizer.learningrate=1", "Did you mean 'learning_rate'"),
        ("--config.steps=ten", "PPO.steps must be a whole number"),
        ("--config.steps=2.5", "PPO.steps must be a whole number"),
        ("--config.steps", "needs a value"),
        ("--steps=3", "looks like --config.steps=10"),
        ("--config.data.path=x", r"as in --config.data\[0\].path"),
        ("--config.data[3].path=x", r"no \[3\]"),
        ("--config.steps.x=1", "no parts"),
        ("--config.rollout.temperature=0", r"temperature must be a number \(above 0\)"),
        ("--config.actor.dtype=half", "'float32' or 'bfloat16' or None"),
        ("--config.reference.dtype=float32", "missing 1 required.*path"),
        ("--config.kl=Kl(1)", "no config.Kl"),
        ("--config.kl.placement=loss --config.kl.estimator=k1", "expected gradient of zero"),
        ("--config.minibatches=33", "only 32 samples"),
        ("--config.checkpoint.keep_best=True --config.eval_fraction=0", "needs eval_data"),
    ],
)
def test_a_mistaken_override_is_explained(override, message):
    with pytest.raises(UserError, match=message):
        load_config("ppo", override.split())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.Rollout(max_tokens=3)", "line 3: Rollout has no field 'max_tokens'. Did you mean 'max_new_tokens'"),
        ("config.Modell('x')", "Did you mean 'Model'"),
        ("config.Model('x', config.Optimizer())", "by keyword"),
        ("config.SFT('run', model=3, data='x')", "model must be a config.Model"),
        ("config.SFT('run', model='x', data=[1, 2])", "data must be a list, each item a config.Source"),
        ("config.Model('x')", "must return a stage"),
        ("(", "SyntaxError"),
    ],
)
def test_a_mistake_in_the_file_is_explained(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"from jaxrlhf import config\ndef get_config():\n    return {body}\n")
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "mine.py"))


def test_data_is_looked_for_in_the_working_folder_and_then_beside_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("ppo").data[0].path.endswith("configs/data/review_openings.jsonl")
    (tmp_path / "data").mkdir(), (tmp_path / "data/review_openings.jsonl").touch()
    assert load_config("ppo").data[0].path == "data/review_openings.jsonl"


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ("steps=99 mesh.tensor=2 microbatch_tokens=9 rollout.engine.slots=2 eval_every=3 checkpoint.keep=5", []),
        ("seed=1 kl.target=5", ["seed was 0 and is 1", "kl.target was None and is 5.0"]),
        (
            "actor.lora.rank=2 rewards[0].weight=2",
            ["actor.lora was None and is LoRA", "rewards[0].weight was 1.0 and is 2.0"],
        ),
    ],
)
def test_which_changes_a_resume_may_make(overrides, changes):
    record = functools.partial(make_record, fingerprints={})
    changed = load_config("ppo", [f"--config.{override}" for override in overrides.split()])
    assert changes_between(record(load_config("ppo")), record(changed)) == changes


def test_a_resume_says_when_other_ids_may_come_from_a_correction():
    old, new = (make_record(load_config("sft"), {"data": content}) for content in "ab")
    assert not any("CHANGELOG" in change for change in changes_between(old, new))
    del old["data_rules"]
    assert "CHANGELOG.md" in changes_between(old, new)[-1]
    assert changes_between(old, new | {"fingerprints": old["fingerprints"]}) == []


@pytest.mark.parametrize(
    ("stage", "override", "ours"),
    [
        ("grpo", "learning_rate", "actor.optimizer.learning_rate"),
        ("dpo", "learning_rate", "model.optimizer.learning_rate"),
        ("grpo", "actor.lr", "optimizer.learning_rate"),
        ("grpo", "beta", "kl.coef"),
        ("grpo", "rollout.num_generations", "samples_per_prompt"),
        ("ppo", "num_train_epochs", "epochs"),
        ("sft", "per_device_train_batch_size", "batch_size"),
    ],
)
def test_a_peers_name_for_a_setting_gets_ours(stage, override, ours):
    with pytest.raises(UserError, match=f"Here that is '{ours}'"):
        load_config(stage, [f"--config.{override}=1"])


@pytest.mark.parametrize(
    ("stage", "names"), [("grpo", peers._BOTH | peers._ONLINE), ("dpo", peers._BOTH | peers._OFFLINE)]
)
def test_each_of_those_is_a_setting(stage, names):
    settings = load_config(stage)
    for name in names:
        operator.attrgetter(peers.our_name(name, set(vars(settings))))(settings)

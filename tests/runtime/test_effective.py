"""The values that a run takes for the settings that its config leaves open, and keeps when it goes on."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from jaxrlhf import config
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import CPU
from jaxrlhf.storage.record import changes_between, doubtful_changes, make_record
from jaxrlhf.training.effective import as_it_began, as_it_runs
from jaxrlhf.training.loop import make_trainer
from tests.harness import offline_config, online_config, phrases
from tests.runtime.releases import config_of_0_1
from tests.stages.following import with_options

pytestmark = pytest.mark.usefixtures("few_devices")


def record_of(given, earlier=None):
    settings, context = as_it_began(given, earlier), Context.on_devices()
    return make_record(as_it_runs(settings, make_trainer(settings, context), context), {}, given=given)


@pytest.mark.parametrize(
    ("kind", "lora", "rates"),
    [
        (config.PPO, None, {"actor": 1e-6, "critic": 1e-5}),
        (config.GRPO, config.LoRA(2), {"actor": 1e-5}),
        (config.SFT, config.LoRA(2), {"model": 2e-4}),
        (config.RewardTraining, None, {"model": 1e-5}),
        (config.DPO, None, {"model": 1e-6}),
    ],
)
def test_the_rate_follows_the_stage_and_lora(zoo, tmp_path, kind, lora, rates):
    models = {role: config.Critic() if role == "critic" else config.Model(zoo(), lora=lora) for role in rates}
    make_config = offline_config if "model" in rates else online_config
    recorded = record_of(make_config(kind, zoo, tmp_path, **models))["config"]
    assert {role: recorded[role]["optimizer"]["learning_rate"] for role in rates} == rates


@pytest.mark.parametrize(
    ("good", "given", "weights"),
    [(2, {}, [4, 1]), (5, {}, [1, 1]), (8, {}, [1, 4]), (8, {"desirable_weight": 2}, [2, 1])],
)
def test_kto_evens_out_a_rare_label(zoo, tmp_path, good, given, weights):
    rows = [{"prompt": text, "completion": "cat", "label": index < good} for index, text in enumerate(phrases(10))]
    recorded = record_of(offline_config(config.KTO, zoo, tmp_path, rows=rows, **given))["config"]
    assert [recorded["desirable_weight"], recorded["undesirable_weight"]] == weights


def test_beta_follows_the_loss_and_an_earlier_run_keeps_its_own(zoo, tmp_path):
    settings = offline_config(config.DPO, zoo, tmp_path, loss="simpo")
    assert record_of(replace(settings, loss="ipo"))["config"]["beta"] == 0.1
    earlier = record_of(settings)
    assert earlier["config"]["beta"] == 2
    del earlier["given"]  # As 0.2.0 wrote it.
    earlier["config"]["beta"] = 0.1
    assert as_it_began(settings, earlier).beta == 0.1


def test_the_corrections_are_on_where_they_matter_and_cost_no_pass(zoo, tmp_path):
    actor = config.Model(zoo(), dtype="bfloat16")
    settings = online_config(config.PPO, zoo, tmp_path, actor=actor, rollout={"top_p": 0.9})
    stage = make_trainer(settings, Context.on_devices())
    assert stage.chosen_settings()["importance_correction"] and stage.chosen_settings()["truncation_correction"]
    assert "actor logprobs" not in [program.name for program in stage.programs]


def test_a_run_keeps_what_it_took_whatever_the_defaults_become(zoo, tmp_path, monkeypatch):
    settings = online_config(config.GRPO, zoo, tmp_path, actor=zoo())
    old = record_of(settings)
    assert (old["config"]["actor"]["dtype"], old["config"]["importance_correction"]) == ("float32", False)
    monkeypatch.setattr(config.GRPO, "usual_rate", 0.5)
    monkeypatch.setattr("jaxrlhf.runtime.context.platform_of", lambda device: replace(CPU, dtype="bfloat16"))
    assert record_of(settings, old) == old
    assert record_of(settings)["config"]["actor"]["dtype"] == "bfloat16"


def test_a_rate_that_is_taken_out_of_the_config_is_a_change(zoo, tmp_path):
    old = record_of(settings := online_config(config.GRPO, zoo, tmp_path))
    new = record_of(replace(settings, actor=config.Model(zoo(), optimizer=config.Optimizer(epsilon=1e-2))), old)
    assert changes_between(old, new) == ["actor.optimizer.learning_rate was 0.003 and is 1e-06"]


def test_a_resume_onto_a_stale_engine_is_corrected_and_recorded(zoo, tmp_path):
    old = record_of(settings := online_config(config.GRPO, zoo, tmp_path))
    engine = config.VLLM(urls=["http://127.0.0.1:1"], max_staleness=1)
    new = record_of(with_options(settings, {"rollout.engine": engine}), old)
    assert not changes_between(old, new)
    assert doubtful_changes(old, new) == [
        "rollout.engine was 'JaxSampler' and is 'VLLM'",
        "importance_correction was False and is True",
    ]


@pytest.fixture
def of_0_1():
    with tarfile.open(Path(__file__).parent / "format_1.tar.gz") as archive:
        return json.load(archive.extractfile("run/config.json"))


def test_an_earlier_run_in_bfloat16_stays_uncorrected(of_0_1):
    of_0_1["config"]["actor"]["dtype"] = "bfloat16"
    settings = as_it_began(with_options(config_of_0_1(4), {"actor.dtype": "bfloat16"}), of_0_1)
    assert not settings.corrects_for_sampler("bfloat16")


def test_a_setting_that_the_runs_release_lacked_is_compared_with_what_that_did(of_0_1):
    settings = with_options(as_it_began(config_of_0_1(4), of_0_1), {"importance_cap": 3, "rollout.stop": ["."]})
    changes = changes_between(of_0_1, make_record(settings, {}))
    assert changes == ["rollout.stop was [] and is ['.']", "importance_cap was 2.0 and is 3.0"]

"""Weights that follow the step, and prompts that rest, in whole runs."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import jaxrlhf
from jaxrlhf import UserError, config
from tests.functions import from_the_third, half_solved
from tests.harness import assert_same_run, on_two_hosts, online_config, phrases
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
REST = 3


def settings_for(zoo, folder, **options):
    rows = [{"text": text, "easy": index % 2 == 0} for index, text in enumerate(phrases(14))]
    first, later = write_jsonl(folder / "first.jsonl", rows[:6]), write_jsonl(folder / "later.jsonl", rows[6:])
    defaults = {
        "data": [config.Source(first), config.Source(later, weight=from_the_third)],
        "rewards": [half_solved],
        "curriculum": config.Curriculum(rest=REST),
        "kl": config.KL(0),
        "steps": 7,
    }
    return online_config(config.GRPO, zoo, folder, **defaults | options)


def groups_by_step(run_dir):
    steps = [read_jsonl(file) for file in sorted(Path(run_dir, "rollouts").iterdir())]
    return [[lines[start : start + 3] for start in range(0, len(lines), 3)] for lines in steps]


def assert_follows_weights_and_rests(run_dir):
    """Worked out from the lines alone."""
    solved_in, came_back = {}, 0
    for step, (groups, metrics) in enumerate(
        zip(groups_by_step(run_dir), jaxrlhf.read_metrics(run_dir), strict=True), 1
    ):
        firsts = [group[0] for group in groups]
        assert Counter(line["source"] for line in firsts) == ({"first": 3} if step < 3 else {"first": 1, "later": 2})
        assert all(step - solved_in.get(line["row"], -REST) > REST for line in firsts)
        came_back += sum(line["row"] in solved_in for line in firsts)
        solved_in |= {group[0]["row"]: step for group in groups if all(line["reward"] == 1 for line in group)}
        assert metrics["curriculum/resting"] == sum(step - at < REST for at in solved_in.values())
    assert came_back


@pytest.mark.slow
def test_a_run_follows_its_weights_rests_what_it_has_solved_and_names_rows_groups_and_steps(zoo, tmp_path):
    settings = settings_for(zoo, tmp_path)
    jaxrlhf.run(replace(settings, steps=3))
    jaxrlhf.run(settings)
    assert_follows_weights_and_rests(settings.run_dir)
    lines = [line for groups in groups_by_step(settings.run_dir) for group in groups for line in group]
    assert [(line["step"], line["group"]) for line in lines] == [(index // 9 + 1, index // 3) for index in range(63)]
    named = {(line["row"], line["prompt"]) for line in lines}
    assert len(named) == len({row for row, _ in named}) == len({prompt for _, prompt in named})

    other = [{"text": "new", "easy": True, "more": 1}, *read_jsonl(tmp_path / "first.jsonl")[::-1]]
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "other", data=other, steps=2))
    again = {(group[0]["row"], group[0]["prompt"]) for groups in groups_by_step(tmp_path / "other") for group in groups}
    assert {prompt for _, prompt in again - named} <= {"new"}

    edited = [settings.data[0], replace(settings.data[1], weight=lambda step: 1.0)]
    with pytest.raises(UserError, match=r"data\[1\].weight"):
        jaxrlhf.run(replace(settings, data=edited, steps=8))


@pytest.mark.slow
def test_a_resume_is_exact_with_overlap_resampling_and_pretraining(zoo, tmp_path):
    texts = [[{"text": text} for text in phrases(5, seed)] for seed in (1, 2)]
    texts = [config.Source(texts[0]), config.Source(texts[1], weight=from_the_third)]
    options = {"resample_rounds": 1, "pretrain": config.Pretrain(texts, batch_size=2, max_tokens=16), "steps": 5}
    whole = settings_for(zoo, tmp_path, rollout={"extra_prompts": 4}, **options)
    jaxrlhf.run(whole)
    for steps in (1, 3, 5):
        jaxrlhf.run(replace(whole, run_dir=tmp_path / "parts", steps=steps))
    assert_same_run(tmp_path / "run", tmp_path / "parts")
    metrics = jaxrlhf.read_metrics(whole.run_dir)
    assert metrics[2]["curriculum/resting"] > 0 and any(line["groups/rounds"] == 2 for line in metrics)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_rest_the_same_prompts_and_resume(zoo, tmp_path):
    settings = settings_for(zoo, tmp_path)
    for steps in (3, 7):
        statuses, messages = on_two_hosts(tmp_path, replace(settings, steps=steps))
        assert statuses == [0, 0], messages
    assert_follows_weights_and_rests(settings.run_dir)


def test_a_weight_that_goes_wrong_at_a_late_step_is_refused_before_training(zoo, tmp_path):
    data = config.Source([{"text": "cat", "easy": True}], weight=lambda step: 5 - step)
    with pytest.raises(UserError, match="At step 5, every source has weight 0"):
        jaxrlhf.run(settings_for(zoo, tmp_path, data=data))
    assert not (tmp_path / "run/metrics.jsonl").exists()

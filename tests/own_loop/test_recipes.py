"""The recipes in examples/, at toy size."""

import functools
import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxrlhf
from examples import grpo_by_hand, online_dpo, per_turn_rewards, self_play
from jaxrlhf import config
from jaxrlhf.data.examples import Prompt
from tests.commands import RECIPES
from tests.functions import odd_share
from tests.harness import distance, online_config
from tests.own_loop.comparisons import PLAIN_DESCENT, gradient_between, torch_gradient, torch_logprobs
from tests.own_loop.loop import open_policy
from tests.tiny import load_torch, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def score_of(episode):
    return odd_share([episode.completion_ids])[0]


def episode_of(line):
    problem = Prompt(line["prompt_ids"], line["prompt"], None, {})
    episode = jaxrlhf.Episode(problem)
    episode.add_sampled(line["completion_ids"], line["logprobs"], version=0)
    return episode


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_short_and_runs(zoo, tmp_path, monkeypatch, name):
    monkeypatch.setattr(jaxrlhf, "Policy", functools.partial(jaxrlhf.Policy, microbatch_tokens=128))  # Less to compile.
    recipe = importlib.import_module(f"examples.{name}")
    assert len(Path(recipe.__file__).read_text().splitlines()) < 80
    recipe.main(zoo(), tmp_path, steps=1)
    before, step, after = jaxrlhf.read_metrics(tmp_path)
    assert (before["step"], after["step"], step["skipped_updates"]) == (0, 1, 0) and after["eval/reward"] >= 0
    assert (tmp_path / "export/model.safetensors").exists()


@pytest.mark.slow
def test_grpo_by_hand_has_the_stages_gradient(zoo, tmp_path, monkeypatch):
    actor, rollout = config.Model(zoo(), optimizer=PLAIN_DESCENT), {"samples_per_prompt": grpo_by_hand.SAMPLES}
    stage = online_config(config.GRPO, zoo, tmp_path, actor=actor, rollout=rollout, steps=1, kl=config.KL(0))
    expected = gradient_between(zoo(), jaxrlhf.run(stage))
    episodes = [episode_of(line) for line in read_jsonl(tmp_path / "run/rollouts/step_000001.jsonl")]

    policy = open_policy(zoo(), tmp_path / "by_hand", optimizer=PLAIN_DESCENT)
    monkeypatch.setattr(policy, "sample", lambda *_, **__: episodes)
    monkeypatch.setattr(grpo_by_hand, "grade", score_of)
    grpo_by_hand.train_step(policy)
    assert distance(gradient_between(zoo(), policy.export()), expected) < 1e-4


@pytest.mark.slow
def test_online_dpo_has_the_gradient_of_the_dpo_loss(zoo, tmp_path, monkeypatch):
    policy = open_policy(zoo(), tmp_path, optimizer=PLAIN_DESCENT)
    episodes = policy.sample(online_dpo.PROMPTS, samples=2, max_new_tokens=4)
    monkeypatch.setattr(policy, "sample", lambda *_, **__: episodes)
    monkeypatch.setattr(online_dpo, "score", score_of)
    online_dpo.train_step(policy)  # In the first step every margin is 0.
    moved, initial = load_torch(policy.export()), load_torch(zoo())
    moved.save_pretrained(tmp_path / "moved")
    metrics = online_dpo.train_step(policy)

    losses = []
    for pair in zip(episodes[::2], episodes[1::2], strict=True):
        ratios = [(torch_logprobs(moved, e) - torch_logprobs(initial, e)).sum() for e in sorted(pair, key=score_of)]
        margin = online_dpo.BETA * (ratios[1] - ratios[0]) * (score_of(pair[0]) != score_of(pair[1]))
        losses.append(-torch.nn.functional.logsigmoid(margin))
    loss = torch.stack(losses).mean()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4) and loss < 0.69
    assert distance(gradient_between(tmp_path / "moved", policy.export()), torch_gradient(moved, loss)) < 1e-3


def test_turns_and_moves_get_their_own_credit():
    problem = Prompt([1], "", None, {"pile": 2})
    episode = jaxrlhf.Episode(problem, [5] * 6, [True, True, False, False, True, False], turn_lengths=[2, 1])
    np.testing.assert_array_equal(per_turn_rewards.along_tokens(episode, np.array([3, 7])), [3, 3, 0, 0, 7, 0])
    for last, expected in ((" 2", [1, -1, 1]), (" 3", [-1, 1, -1])):
        assert self_play.outcomes([jaxrlhf.Episode(problem, completion=last)] * 3) == expected

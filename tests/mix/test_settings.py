"""What a source's own task means before anything runs: its settings, its columns, its record and its preview."""

from dataclasses import replace

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.preview import preview
from jaxrlhf.rewards.sharing import shared_rewards
from jaxrlhf.score import score
from jaxrlhf.storage.record import changes_between, make_record
from jaxrlhf.verifiers import FinalAnswer, Length, Matches
from tests.agents.helpers import Counter, Echo, add
from tests.agents.setups import agent_config
from tests.functions import odd_share
from tests.tiny import make_tokenizer

ROWS = [{"prompt": "cat"}]


def solve(base_url, api_key):
    return 1.0


def grpo(*sources, **settings):
    return config.GRPO("run", actor="model", data=list(sources), **{"rewards": [odd_share]} | settings)


def source(**settings):
    return config.Source(ROWS, label="mine", **settings)


def test_none_is_the_stages_and_a_value_replaces_it_with_what_cannot_go_with_it():
    rollout = config.Rollout(2, samples_per_prompt=2, tools=[add], environment=Echo, max_episode_tokens=900)
    own = [source(tools=[], max_turns=2), source(environment_factory=Counter), source(agent=solve, rewards=[])]
    same, fewer, factory, agent = grpo(source(), *own, rollout=rollout).tasks
    assert (same.rollout, same.rewards) == (rollout, (config.RewardFunction(odd_share),))
    assert fewer.rollout == replace(rollout, tools=(), max_turns=2)
    assert factory.rollout == replace(rollout, environment=None, environment_factory=Counter)
    assert (agent.rollout, agent.rewards) == (replace(rollout, tools=(), environment=None, agent=solve), ())
    [with_tools] = grpo(source(tools=[add]), rollout=agent.rollout).tasks
    assert with_tools.rollout == replace(rollout, environment=None)


def test_shapes_follow_the_largest_task_even_if_it_is_only_held_out():
    rollout = config.Rollout(2, samples_per_prompt=2, max_new_tokens=10, tools=[add], max_episode_tokens=100)
    settings = grpo(source(max_turns=3), eval_data=source(tools=[], max_new_tokens=500), rollout=rollout)
    assert [task.rollout.episode_tokens for task in settings.tasks] == [100, 500]
    widest = settings.widest_rollout
    assert (widest.has_turns, widest.episode_tokens, widest.sampled_tokens, widest.max_turns) == (True, 500, 500, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: config.SFT("run", model="m", data=source(rewards=len)), "mine has `rewards`, which SFT cannot use"),
        (lambda: config.DPO("run", model="m", data="a", eval_data=source(tools=[])), "`tools`, which DPO cannot"),
        (lambda: config.Pretrain(source(max_new_tokens=3)), "`max_new_tokens`, which the pretraining loss cannot"),
        (lambda: score("m", source(agent=solve)), "`agent`, which this command cannot use"),
        (lambda: grpo(source(max_turns=3)), "mine has max_turns, which needs tools"),
        (lambda: grpo(source(agent=solve, tools=[add])), "mine: An agent brings its own tools"),
        (lambda: grpo(source(environment=Echo, environment_factory=Counter)), "mine: Give .* not both"),
        (lambda: grpo(config.Source("a", rewards=len), eval_data=source(), rewards=[]), "mine has none"),
        (lambda: grpo(source(max_new_tokens=4), overlong_tokens=5), "overlong_tokens .* for mine"),
        (lambda: grpo(source(tools=[add], continue_final_message=True)), "continue_final_message cannot be used"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_equal_rewards_are_one_whatever_their_weights_and_two_checkers_may_share_a_name():
    model, judge = config.RewardModel("m"), config.JudgeReward("http://127.0.0.1:1/v1")
    first = [model, judge, config.RewardFunction(len, name="right")]
    second = [replace(judge, weight=-1), replace(model, weight=2), model, config.RewardFunction(sum, name="right")]
    assert [(each.name, each.title, each.weights) for each in shared_rewards([first, second])] == [
        ("model", "model", {0: 1, 1: 2}),
        ("judge", "judge", {0: 1}),
        ("right", "right", {0: 1}),
        ("judge_2", "judge_2", {1: -1}),  # Its worst grade is the other end of the scale.
        ("model_2", "model_2", {1: 1}),
        ("right", "right_2", {1: 1}),
    ]


@pytest.mark.parametrize("checker", [FinalAnswer(), lambda completions, answer, hint=None: [1.0] * len(answer)])
def test_a_misnamed_column_is_noticed_though_another_reward_scores_its_source(checker, log_lines):
    def load(*sources, **settings):
        return load_stage_data(grpo(*sources, **settings), Tokenizer(make_tokenizer()), 999)

    sound = config.Source([{"prompt": "cat", "answer": "1", "hint": "x"}], label="sound")
    misnamed = config.Source([{"prompt": "dog", "solution": "1"}], label="misnamed")
    rewards = [checker, Matches("a")]
    facts = "reads the column 'answer', which misnamed does not have. Beside the prompt it has solution."
    load(sound, misnamed, rewards=rewards)
    assert [facts in line for line in log_lines if "does not have" in line] == [True]
    with pytest.raises(UserError, match=facts):
        load(replace(sound, rewards=config.RewardFunction(checker, weight=2)), replace(misnamed, rewards=rewards))
    log_lines.clear()
    load(sound, replace(misnamed, rewards=rewards[1:]), rewards=rewards)
    assert not any("does not have" in line for line in log_lines)


def test_a_resume_notices_a_change_to_a_training_sources_task():
    def recorded(reward, *overrides):
        own = source(rewards=reward, tools=[add])
        return make_record(apply_overrides(grpo(own, eval_data=own), [f"--config.{x}" for x in overrides]), {})

    old = recorded(lambda prompts: [1])
    free = ("data[0].rewards[0].timeout=5", "data[0].rewards[0].name=other", "eval_data[0].max_new_tokens=5")
    assert changes_between(old, recorded(lambda prompts: [1], *free)) == []
    assert changes_between(old, recorded(lambda prompts: [1], "data[0].max_turns=2")) == [
        "data[0].max_turns was None and is 2"
    ]
    [edit] = changes_between(old, recorded(lambda prompts: [2]))
    assert edit.startswith("the code of data[0].rewards[0].fn was edited") and "data[0].tools[0]" in old["functions"]


def test_preview_shows_each_source_with_its_own_task(zoo, tmp_path):
    data = [
        config.Source(ROWS, label="plain", rewards=config.RewardFunction(Length(3), weight=0.5), max_new_tokens=7),
        config.Source(ROWS, label="sums", tools=[add], max_turns=2),
        config.Source(ROWS, label="game", environment=Echo, rewards=[]),
    ]
    text = preview(agent_config(config.GRPO, zoo, tmp_path, rollout={}, data=data, rewards=odd_share))
    plain, sums, game = (part.partition("\nColumns")[2] for part in text.split(": 1 examples")[1:])
    assert "Rewards: length (weight 0.5).\nLimit: 7 new tokens." in plain and "add" not in plain + game
    assert "Rewards: odd_share.\nTools of its first row: add.\nLimits: 2 turns of 24 new tokens, and 160" in sums
    assert "<tool_call>" in sums and "Environment: Echo.\nLimits: 8 turns" in game and "(observation)" in game


def test_preview_gives_each_source_its_mean_share(zoo, tmp_path):
    late = config.Source(ROWS, label="late", weight=lambda step: 3 * (step == 2))
    data = [config.Source(ROWS, label="steady"), late]
    text = preview(agent_config(config.GRPO, zoo, tmp_path, rollout={}, data=data, rewards=odd_share, steps=2))
    assert text.endswith("steady 62.5%, late 37.5%.")  # All of step 1, and a quarter of step 2.


def test_preview_warns_of_a_reward_that_asks_for_a_column_that_no_row_has(zoo, tmp_path, log_lines):
    def warnings_for(reward):
        log_lines.clear()
        data = [{"prompt": "cat", "Answer": "1"}]
        preview(agent_config(config.GRPO, zoo, tmp_path, rollout={}, data=data, rewards=reward))
        return [line for line in log_lines if line.startswith("Training would stop")]

    assert warnings_for(lambda completions, answer: []) == []
    [warning] = warnings_for(lambda completions, answers: [])
    assert "needs 'answers'" in warning

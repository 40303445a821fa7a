"""Steps that do not wait for their slowest episodes."""

import asyncio
import collections
import math
import random
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import Step, UserError, config
from jaxrlhf.commands.planning import rehearsal
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rollout.group import groups_of
from tests.agents.helpers import Echo, environments_turns
from tests.agents.setups import agent_config, scripted, scripted_config
from tests.harness import OPTIMIZER, on_two_hosts, online_config, phrases, start, torch_logits, untimed
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
ROLLOUT = {"extra_prompts": 4, "max_new_tokens": 40, "stop_token_ids": list(range(20))}


def settings_for(zoo, folder, rollout=None, **options):
    options = {"data": [{"text": text} for text in phrases(60)], "kl": config.KL(0), "steps": 6} | options
    return online_config(config.GRPO, zoo, folder, rollout=ROLLOUT | (rollout or {}), **options)


def lines_of(settings):
    stage = start(settings)[0]
    return [stage.step(step).samples for step in range(1, settings.steps + 1)]


@pytest.mark.slow
def test_under_fixed_weights_the_completions_are_those_of_waiting_whatever_the_slots(zoo, tmp_path):
    frozen = config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=1e-30))
    waiting = lines_of(settings_for(zoo, tmp_path, {"extra_prompts": 0}, actor=frozen, steps=8))
    expected = [(line["prompt"], line["completion_ids"]) for lines in waiting for line in lines]
    engines = (config.JaxSampler(), config.JaxSampler(slots=2, cache_tokens=1))
    first, second = (lines_of(settings_for(zoo, tmp_path, {"engine": engine}, actor=frozen)) for engine in engines)
    found = [(line["prompt"], line["completion_ids"]) for lines in first for line in lines]
    assert found == [(line["prompt"], line["completion_ids"]) for lines in second for line in lines]
    assert found != expected[: len(found)] and all(line in expected for line in found)
    assert all(line in found for line in expected[:27])  # The first three steps' prompts are overdue by the sixth.
    assert 0 < max(step - line["weights_version"] for step, lines in enumerate(first) for line in lines) <= 4


@pytest.mark.slow
def test_each_token_keeps_the_probability_of_the_weights_that_drew_it_and_the_loss_corrects_for_that(zoo, tmp_path):
    settings = settings_for(zoo, tmp_path, actor=config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=0.03)))
    (stage, corrected), (other, uncorrected) = start(settings), start(replace(settings, importance_correction=False))
    stage.step(1), other.step(1), other.step(2)
    outcome, theirs, mixed = stage.step(2), load_torch(zoo()), 0
    for line in outcome.samples:
        ids, prompt = line["completion_ids"], line["prompt_ids"]
        logits = torch.tensor(torch_logits(theirs, prompt + ids)[len(prompt) - 1 : -1])
        is_old = np.abs(logits.log_softmax(-1)[range(len(ids)), ids].numpy() - line["logprobs"]) < 1e-5
        assert is_old[0] == (line["weights_version"] == 0) and is_old.tolist() == sorted(is_old, reverse=True)
        assert line.get("versions", [line["weights_version"]] * len(ids)) == (~is_old).astype(int).tolist()
        mixed += is_old[0] and not is_old[-1]
    assert mixed and outcome.metrics["sampler/staleness"] > 0 and outcome.metrics["sampler/logprob_gap"] > 1e-3
    name = next(iter(corrected["actor"][1]))
    assert not np.allclose(corrected["actor"][1][name], uncorrected["actor"][1][name], rtol=1e-3, atol=0)


@pytest.mark.slow
def test_a_resume_is_exact_and_without_extra_prompts_those_left_over_are_still_used(zoo, tmp_path):
    """Only the unbroken run is evaluated after steps 1 and 3, which must leave the unfinished groups as they are."""
    options = {"steps": 4, "eval_data": [{"text": "held out"}]}
    whole, parts = (settings_for(zoo, tmp_path, run_dir=tmp_path / name, **options) for name in ("whole", "parts"))
    whole = replace(whole, eval_every=1)
    for settings in (whole, replace(parts, steps=2), parts):
        jaxrlhf.run(settings)
    for name in ("rollouts/step_000003.jsonl", "rollouts/step_000004.jsonl", "export/model.safetensors"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "parts" / name).read_bytes()
    for one, other in zip(*(untimed(jaxrlhf.read_metrics(run.run_dir)) for run in (whole, parts)), strict=True):
        assert {name: value for name, value in one.items() if name in other or "eval/" not in name} == other

    jaxrlhf.run(replace(parts, steps=7, rollout=replace(parts.rollout, extra_prompts=0)), allow_changes=True)
    used = [line["prompt"] for file in (tmp_path / "parts/rollouts").iterdir() for line in read_jsonl(file)[::3]]
    stream = start(parts)[0].collector.stream
    assert sorted(used) == sorted(prompt.content for block in range(7) for prompt in stream.take(3 * block, 3))


def test_a_step_ends_at_the_worked_token_and_waits_for_a_group_that_is_too_old(zoo, tmp_path, monkeypatch):
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "extra_prompts": 1, "max_age": 2}
    stage, lengths = start(settings_for(zoo, tmp_path, rollout))[0], {}
    for block, pair in enumerate([(30, 2), (3, 4), (5, 1), (2, 9), (1, 1)]):
        [group] = groups_of([Prompt([], "", None, {})], 2, 1.0, (0, 1, block + 1, 0))
        lengths |= dict(zip(group.seeds, pair, strict=True))
    monkeypatch.setattr(rehearsal, "_completion", lambda seed, limit: [70] * lengths[seed])
    programs, decoding = stage.collector.engine.run, rehearsal._SimulatedDecoding(stage.collector.engine.decoding)
    programs.lay_out.stand_in = programs.empty.stand_in = programs.prefill.stand_in = lambda *_: None
    for program in programs.decode.values():
        program.stand_in = lambda *given: decoding.decode(collections.defaultdict(float), *given)
    steps = [stage.collector.collect(step, stage.counters)[0].episodes for step in range(1, 5)]
    # The first group gains 4 tokens, and is then due. Meanwhile the third ends, so the next step needs no token.
    assert [[episode.versions for episode in step] for step in steps] == [
        [[0] * 3, [0] * 4],
        [[0] * 4 + [1] * 26, [0] * 2],
        [[1] * 5, [1]],
        [[3], [3]],
    ]


@pytest.mark.slow
def test_an_episode_goes_on_under_new_weights_after_a_tool_that_ran_during_an_update(zoo, tmp_path):
    """The first prompt's answers wait for the second step, and its group is due in the third."""
    may_answer, made, closed = threading.Event(), [], []

    class Waits(Echo):
        is_slow = False

        def reset(self, prompt):
            self.is_slow = prompt == first.content
            made.append(self)

        def step(self, message):
            assert not self.is_slow or may_answer.wait(60)
            return super().step(message)

        def close(self):
            closed.append(self)

    rollout = {"environment": Waits, "prompts_per_step": 1, "extra_prompts": 1, "max_age": 3, "max_new_tokens": 8}
    actor = replace(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout).actor, optimizer=config.Optimizer(0.03))
    stage, _ = start(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, actor=actor, steps=3))
    [first] = stage.collector.stream.take(0, 1)
    with stage.running():
        outcomes = [stage.step(1), stage.step(2)]
        assert not any(environment.is_slow for environment in closed)
        threading.Timer(0.5, may_answer.set).start()
        outcomes.append(stage.step(3))
    assert [outcome.samples[0]["prompt"] == first.content for outcome in outcomes] == [False, False, True]
    assert sorted(map(id, closed[1:])) == sorted(map(id, made)) and len(made) == 12
    metrics = outcomes[2].metrics
    assert metrics["sampler/staleness"] == 2 and min(metrics["perf/trainer_idle"], metrics["perf/sampler_idle"]) > 0.2
    initial = load_torch(actor.path)
    for line in outcomes[2].samples:
        sampled = np.array(line["completion_mask"], bool)
        gaps = policy_of(initial, line["prompt_ids"], line["completion_ids"])[0].detach().numpy() - line["logprobs"]
        assert (np.abs(gaps[sampled]) < 1e-4).tolist() == [version == 0 for version in line["versions"]]
        assert (line["versions"][0], line["versions"][-1]) == (0, 2) and len(line["turn_rewards"]) > 1
        assert sum(line["turn_rewards"]) == line["reward"]


def test_a_slow_reset_holds_up_only_its_own_group(zoo, tmp_path):
    others_ended = threading.Semaphore(0)

    class SlowToOpen(Echo):
        async def reset(self, prompt):
            for _ in range(2 * (prompt == first.content)):
                assert await asyncio.to_thread(others_ended.acquire, timeout=20)

        def step(self, message):
            others_ended.release()
            return Step(None, len(message["content"]), done=True)

    stage, _ = start(agent_config(config.GRPO, zoo, tmp_path, rollout={"environment": SlowToOpen}))
    first = stage.collector.stream.take(0, 3)[0]
    with stage.running():
        episodes = stage.collector.collect(1, stage.counters)[0].episodes
    assert [episode.stop_reason == "error" for episode in episodes] == [False] * 9


def test_a_game_on_the_global_random_numbers_gives_a_group_one_problem_while_others_play(zoo, tmp_path):
    class Game:
        def reset(self, seed):
            random.seed(seed)
            time.sleep(0.01)
            self.problem = random.random()

        def step(self, message):
            for _ in range(random.SystemRandom().randrange(40)):
                random.random(), time.sleep(0.005)
            return Step(None, math.nan, done=True)

    sizes = {"prompts_per_step": 2, "samples_per_prompt": 3, "extra_prompts": 4, "environment": Game}
    with (stage := scripted(scripted_config(zoo, tmp_path, 3, rollout=sizes), [["Go."]])).running():
        for step in range(1, 5):
            episodes = stage.collector.collect(step, stage.counters)[0].episodes
            assert len({episode.environment.problem for episode in episodes}) == 2
            assert all(episode.turn_rewards == [0] for episode in episodes)  # NaN would spoil PPO's returns.


def test_quick_failures_come_in_the_steps_in_which_they_are_due(zoo, tmp_path):
    class Flaky(Echo):
        def reset(self, prompt):
            assert prompt not in failing

    sizes = {"prompts_per_step": 2, "extra_prompts": 4, "max_age": 3, "environment": Flaky}
    stage = scripted(scripted_config(zoo, tmp_path, 2, rollout=sizes), [["a", "b", "c"]])
    failing = [stage.collector.stream.take(2 * batch, 2)[0].content for batch in range(2)]
    with stage.running():
        assert [stage.step(step).metrics["episode/failed"] for step in (1, 2, 3)] == [0, 2, 2]


def test_another_batch_size_after_a_resume_repeats_no_prompt_and_no_seed(zoo, tmp_path):
    class Seeded(Echo):
        def reset(self, seed):
            self.seed = seed

    counters, seen, rows = {"prompts": 0}, [], [{"prompt": text} for text in phrases(60)]
    for size, extra, steps in [(2, 3, range(1, 5)), (5, 0, range(5, 9))]:
        sizes = {"prompts_per_step": size, "extra_prompts": extra, "environment": Seeded}
        settings = scripted_config(zoo, tmp_path, 1, rollout=sizes, rows=rows)
        with (stage := scripted(settings, [["a", "b", "c"]])).running():
            for step in steps:
                seen += [(e.prompt, e.environment.seed) for e in stage.collector.collect(step, counters)[0].episodes]
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [28, 28]


def agents_with_overlap(zoo, folder, **options):
    rollout = {"environment": Echo, "prompts_per_step": 2, "extra_prompts": 3, "max_age": 2, "max_new_tokens": 8}
    rows = [{"prompt": text} for text in phrases(40)]
    return agent_config(config.GRPO, zoo, folder, rollout=rollout, rows=rows, **options)


def assert_each_prompt_once_and_in_time(settings):
    steps = [read_jsonl(file) for file in sorted(Path(settings.run_dir, "rollouts").iterdir())]
    used = [line["prompt"] for lines in steps for line in lines[::3]]
    stream = start(settings)[0].collector.stream
    begun = [prompt.content for block in range(len(steps) + 2) for prompt in stream.take(2 * block, 2)]
    assert len(set(used)) == 2 * settings.steps and set(begun[: len(used) - 1]) <= set(used) <= set(begun)
    assert 0 < max(step - line["weights_version"] for step, lines in enumerate(steps) for line in lines) <= 2


@pytest.mark.slow
def test_with_tools_a_resume_starts_unfinished_episodes_again_and_loses_no_prompt(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("NAP", "0.05")
    settings = agents_with_overlap(zoo, tmp_path, steps=6, eval_data=[{"prompt": "held out"}], eval_every=2)
    jaxrlhf.run(replace(settings, steps=3))
    jaxrlhf.run(settings)
    assert_each_prompt_once_and_in_time(settings)
    assert {line["weights_version"] for line in read_jsonl(tmp_path / "run/rollouts/step_000004.jsonl")} == {3}


@pytest.mark.slow
def test_two_hosts_overlap_and_each_scores_the_environments_that_it_holds(zoo, tmp_path):
    settings = agents_with_overlap(zoo, tmp_path, steps=4, rewards=[environments_turns], kl=config.KL(0))
    statuses, messages = on_two_hosts(tmp_path, settings, variables=({"NAP": "0.02"}, {"NAP": "0.2"}))
    assert statuses == [0, 0], messages
    assert_each_prompt_once_and_in_time(settings)
    for line in read_jsonl(tmp_path / "run/rollouts/step_000004.jsonl"):
        assert line["rewards"]["environments_turns"] == len(line["turn_rewards"])


@pytest.mark.parametrize(
    ("settings", "ahead", "age"),
    [
        ({"extra_prompts": 5}, 5, 4),
        ({"engine": config.VLLM(max_staleness=3)}, 12, 3),
        ({"engine": config.VLLM(max_staleness=3), "max_age": 2}, 8, 2),
        ({"engine": config.VLLM(max_staleness=3), "extra_prompts": 2}, 2, 3),
    ],
)
def test_the_three_settings_make_one_bound(settings, ahead, age):
    rollout = config.Rollout(4, **settings)
    assert (rollout.groups_ahead, rollout.age_limit) == (ahead, age)


def test_more_extra_prompts_than_the_bound_allows_are_refused():
    with pytest.raises(UserError, match=r"Rollout.max_age=2 .* Raise it to 3"):
        config.Rollout(4, extra_prompts=9, max_age=2)
    with pytest.raises(UserError, match=r"VLLM.max_staleness=1 .* Raise it to 3"):
        config.Rollout(4, extra_prompts=9, engine=config.VLLM(max_staleness=1))

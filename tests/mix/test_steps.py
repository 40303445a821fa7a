"""Steps and runs whose sources have tasks of their own."""

import collections
from dataclasses import replace

import httpx
import numpy as np
import pytest
from mcp.server import MCPServer

import jaxrlhf
from jaxrlhf import RunError, Step, config
from jaxrlhf.commands.planning import rehearsal
from jaxrlhf.commands.planning.stand_ins import with_stand_ins
from jaxrlhf.commands.planning.work import CALL
from jaxrlhf.engines.engine import Result
from jaxrlhf.rollout import environments
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import PLAIN_GPU
from jaxrlhf.training.loop import make_trainer
from tests.agents.helpers import Echo, add, call, environments_turns
from tests.agents.setups import SIZES, agent_config, results_of
from tests.functions import odd_share
from tests.harness import assert_alike, assert_same_run, on_two_hosts, online_config, phrases, start
from tests.marks import EXHAUSTIVE
from tests.stages.following import TOLERANCE, run_ours, run_plain, worst_distance
from tests.tiny import END, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def source(label, columns=None, count=1, **settings):
    """Its prompts begin with its label."""
    rows = [{"prompt": f"{label} {text}", **(columns or {})} for text in phrases(count, longest=2)]
    return config.Source(rows, label=label, **settings)


def mix_config(zoo, folder, data, *, kind=config.GRPO, rollout=None, **settings):
    sizes = {"prompts_per_step": len(data), "samples_per_prompt": 2, "max_new_tokens": 100, "stop_token_ids": None}
    sizes |= {"max_episode_tokens": 400}
    return agent_config(kind, zoo, folder, rollout=sizes | (rollout or {}), data=data, kl=config.KL(0.0), **settings)


def scripted(settings):
    """Each turn says "cat" or more by its sample's index, but the first calls `double` if the prompt shows it."""
    stage, _ = start(settings)
    tokenizer = stage.actor.model.folder.tokenizer

    async def answer(request):
        prompt = tokenizer.spell(request.prompt)
        calls = "double" in prompt and "<tool_call>" not in prompt
        text = call("double", a=21) if calls else "cat" + " cat" * 5 * (request.episode % 2)
        ids = [*tokenizer.encode(text), END][: request.limit]
        return Result(ids, [0.0] * len(ids), "stop" if ids[-1] == END else "length")

    stage.collector.engine.sample = answer
    return stage


def by_label(lines):
    found = collections.defaultdict(list)
    for line in lines:
        found[line["source"]].append(line)
    return found


async def solve(base_url, api_key, model, prompt, prize):
    async with httpx.AsyncClient(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}) as client:
        reply = await client.post("chat/completions", json={"model": model, "messages": prompt})
    return {"score": prize, "words": len(reply.json()["choices"][0]["message"]["content"].split())}


def test_each_source_is_played_and_scored_by_its_own_task(zoo, tmp_path, monkeypatch):
    seen, given, connections = collections.defaultdict(list), {}, []
    server = MCPServer("test")

    @server.tool()
    def double(a: int) -> int:
        """Doubles."""
        return 2 * a

    def checked(source, answer):
        seen["checked"] += zip(source, answer, strict=True)
        return [1.0] * len(source)

    def usual(source, **columns):
        seen["usual"] += source
        assert "answer" not in columns
        return [0.25] * len(source)

    def advantage(rewards, sources, weights, rewards_by_name):
        given.update(zip(sources, rewards.tolist(), strict=True))
        given["weights"] = dict(zip(sources, weights["model"][:, 0], strict=True)), weights["checked"]
        given["scored"] = sources[~np.isnan(rewards_by_name["checked"]).any(1)].tolist()
        return rewards

    connect = environments.Connection
    monkeypatch.setattr(environments, "Connection", lambda *options: connections.append(1) or connect(*options))
    model = config.RewardModel(zoo(head="score"), truncate="longest")
    data = [
        source("short", {"answer": 7}, rewards=[config.RewardFunction(checked, weight=3), model], max_new_tokens=4),
        source("tools", tools=[config.MCP(server)], rewards=[replace(model, weight=2)]),
        source("hasty", tools=[config.MCP(server), add], max_turns=1),
        source("game", environment=Echo, rewards=[]),
        source("agent", {"prize": 5}, agent=solve),
    ]
    held_out = [
        config.Source([{"prompt": text, "answer": 8} for text in ("cat", "dog")], label="short", rewards=checked),
        source("new", environment=Echo, max_turns=2),
    ]
    options = {"rewards": usual, "eval_data": held_out, "advantage": advantage, "overlong_tokens": 2}
    with (stage := scripted(mix_config(zoo, tmp_path, data, **options))).running():
        outcome = stage.step(1)
        trained = {name: sorted(seen.pop(name)) for name in list(seen)}
        evaluated = stage.evaluate(1).metrics

    assert trained == {"checked": [("short", 7)] * 2, "usual": ["agent"] * 2 + ["hasty"] * 2}
    assert seen == {"checked": [("short", 8)] * 2, "usual": ["new"]}
    assert len(connections) == 1 and [each.role for each in stage.frozen_models] == ["reward model"]
    lines = by_label(outcome.samples)
    assert {label: (list(own[1]["rewards"]), own[1]["stop_reason"]) for label, own in lines.items()} == {
        "short": (["checked", "model"], "length"),
        "tools": (["model"], "stop"),
        "hasty": (["usual"], "max_turns"),
        "game": (["environment"], "stop"),
        "agent": (["agent", "agent/words", "usual"], "stop"),
    }
    assert results_of(lines["tools"][0]) == ["42"] and len(lines["short"][1]["completion_ids"]) == 4
    for short, tools, agent in zip(lines["short"], lines["tools"], lines["agent"], strict=True):
        assert short["reward"] == pytest.approx(3 + short["rewards"]["model"])
        assert (tools["reward"], agent["reward"]) == (2 * tools["rewards"]["model"], 5.25)

    assert given["weights"] == ({"short": 1, "tools": 2, "hasty": 0, "game": 0, "agent": 0}, 3)
    assert given["scored"] == ["short"] and given["hasty"] == [0.25, 0.25]
    assert given["short"][1] == pytest.approx(lines["short"][1]["reward"] - 1)  # Overlong, by its own limit.

    metrics = outcome.metrics
    for label, own in lines.items():
        assert metrics[f"source/{label}/reward"] == pytest.approx(np.mean([line["reward"] for line in own]))
        assert metrics[f"source/{label}/episodes"] == 2
    assert [metrics[name] for name in ("reward/usual", "source/agent/reward/agent/words")] == [0.25, 3.5]
    assert [metrics[f"source/{label}/completion/finished"] for label in ("short", "tools", "hasty")] == [0.5, 1, 0]
    assert [metrics[f"source/{label}/episode/turns"] for label in ("tools", "hasty", "game")] == [2, 1, 3]
    assert not {"source/short/episode/turns", "source/game/reward/usual"} & metrics.keys()
    assert [evaluated[name] for name in ("short/reward", "short/count", "new/turns", "new/reward/usual")] == [
        1,
        2,
        2,
        0.25,
    ]
    assert not {"new/reward/checked", "short/reward/environment"} & evaluated.keys()


def test_gdpo_weighs_by_source_and_takes_a_step_that_lacks_one(zoo, tmp_path):
    def odd(completion_ids):
        return [float(len(ids) > 4) for ids in completion_ids]

    data = [
        source("once", rewards=odd),
        source("thrice", rewards=config.RewardFunction(odd, weight=3)),
        source("later", rewards=odd_share, weight=lambda step: step - 1),
    ]
    with (
        stage := scripted(mix_config(zoo, tmp_path, data, advantage="gdpo", rollout={"prompts_per_step": 2}))
    ).running():
        outcome = stage.step(1)
    found = {label: [line["advantage"] for line in own] for label, own in by_label(outcome.samples).items()}
    unit = 1 / np.std([-1, 1, -3, 3], ddof=1)
    assert found == {"once": pytest.approx([-unit, unit], 1e-3), "thrice": pytest.approx([-3 * unit, 3 * unit], 1e-3)}
    assert outcome.metrics["source/later/episodes"] == 0 and "source/later/reward" not in outcome.metrics


def test_other_tasks_hide_neither_a_failing_environment_nor_a_reward_that_gives_nothing(zoo, tmp_path, log_lines):
    outage = []

    class Flaky:
        def step(self, message):
            return Step(None, 1 / (not outage), done=True)

    def correct(completions, **columns):
        return columns["answer"]

    data = [source("sound", {"answer": 1}), source("misnamed", {"solution": 1}), source("game", environment=Flaky)]
    held_out = [replace(each, path=[row | {"prompt": "dog"} for row in each.path.data]) for each in data[:2]]
    settings = mix_config(zoo, tmp_path, data, rewards=[correct, odd_share], eval_data=held_out, steps=9)
    with (stage := scripted(settings)).running():
        stage.evaluate(0)
        assert "The reward correct has scored no held-out sample of 'misnamed'" in log_lines[-1]
        assert np.isnan(stage.step(1).metrics["source/misnamed/reward/correct"])
        outage.append(True)
        assert [stage.step(step).metrics["source/game/episode/failed"] for step in (2, 3)] == [2, 2]
        with pytest.raises(RunError, match="keeps failing, now in 2 of the 2 episodes of step 4 from 'game'"):
            stage.step(4)


def test_a_teacher_teaches_a_source_without_rewards_beside_one_with_them(zoo, tmp_path):
    data = [source("taught"), source("scored", rewards=odd_share)]
    settings = mix_config(zoo, tmp_path, data, kind=config.Distill, teacher=zoo(seed=2, **SIZES))
    with (stage := scripted(settings)).running():
        outcome = stage.step(1)
    assert (
        outcome.metrics["teacher/kl"] > 0 and outcome.metrics["reward/mean"] == outcome.metrics["source/scored/reward"]
    )
    assert outcome.metrics["reward/unscored"] == 0 and "source/taught/reward" not in outcome.metrics


def test_a_mix_is_planned_by_its_largest_task_without_starting_its_tools(zoo, tmp_path):
    model = config.RewardModel(zoo(head="score"), truncate="longest")
    data = [
        source("a", rewards=model, max_new_tokens=8),
        source("b", tools=[config.MCP("no-such-program")], rewards=len),
    ]
    held_out = source("c", rewards=replace(model, weight=2), max_new_tokens=200)
    settings = mix_config(zoo, tmp_path, data, eval_data=held_out, rollout={"max_episode_tokens": 160})
    with with_stand_ins(settings) as stand_in:
        trainer = make_trainer(stand_in, Context.on_devices(None, 4096, platform=PLAIN_GPU))
        uses = rehearsal.rehearse(trainer, stand_in)
    assert trainer.collector.engine.decoding.cache_shape.longest == 64 + 200 - 1
    assert [model.role for model in trainer.frozen_models] == ["reward model"] and uses["actor update"][CALL] == 1


def sampled_mix(kind, zoo, folder, **settings):
    """For the real sampler: a random model's turns end at one of many stop ids."""
    data = [
        source("short", count=4, rewards=[odd_share, config.RewardModel(zoo(head="score"))], max_new_tokens=2),
        source("game", count=4, environment=Echo, rewards=environments_turns),
        source("long", count=4, rewards=odd_share),
    ]
    return agent_config(kind, zoo, folder, rollout={}, data=data, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [config.PPO, pytest.param(config.GRPO, marks=EXHAUSTIVE)])
def test_gradients_of_a_mix_are_pytorchs(zoo, tmp_path, kind):
    gradients, steps, _ = run_ours(settings := sampled_mix(kind, zoo, tmp_path))
    assert worst_distance(gradients, run_plain(settings, steps)) < TOLERANCE
    lines = by_label(line for outcome, *_ in steps for line in outcome.samples)
    longest = {label: max(len(line["completion_ids"]) for line in own) for label, own in lines.items()}
    assert longest["short"] == 2 < longest["long"] <= 24 < longest["game"]
    assert all(outcome.metrics["sampler/logprob_gap_max"] < 1e-4 for outcome, *_ in steps)


@pytest.mark.slow
def test_a_mix_with_overlap_resumes_exactly_and_its_card_has_each_source(zoo, tmp_path):
    data = [
        source("short", count=6, rewards=odd_share, max_new_tokens=2),
        source("long", count=6, rewards=config.RewardFunction(odd_share, weight=-1, name="even")),
    ]
    rollout = {"extra_prompts": 3}
    settings = online_config(config.GRPO, zoo, tmp_path, data=data, rewards=[], rollout=rollout, eval_fraction=0.4)
    settings = replace(settings, curriculum=config.Curriculum(solved_at=9.0))
    jaxrlhf.run(replace(settings, steps=3, eval_every=1, run_dir=tmp_path / "unbroken"))
    for steps in (1, 3):
        export = jaxrlhf.run(replace(settings, steps=steps, eval_every=1))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    last = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert last["eval/short/length"] <= 2 and last["eval/long/reward"] == -last["eval/long/reward/even"]
    card = (export / "README.md").read_text()
    assert "| Reward on long |" in card and "| `data[1].rewards[0].name` | `even` |" in card
    assert "| `curriculum.solved_at` | `9.0` |" in card


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_play_and_score_a_mix_as_one_does(zoo, tmp_path):
    settings = sampled_mix(config.GRPO, zoo, tmp_path, eval_fraction=0.4)
    alone = jaxrlhf.run(replace(settings, run_dir=tmp_path / "alone"))
    statuses, messages = on_two_hosts(tmp_path, settings)
    assert statuses == [0, 0], messages
    assert_alike(tmp_path / "run", alone.parent)

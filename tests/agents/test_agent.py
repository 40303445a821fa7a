"""`Rollout(agent=...)` with OpenAI's client: scripted turns for what can happen, and the sampler for training."""

import asyncio
import math
import sys
import time
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.engines.engine import Result
from jaxrlhf.preview import preview
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder
from jaxrlhf.storage.run_folder import RunFolder
from tests.agents.clients import Client, delegate, echo, use_tools, user
from tests.agents.helpers import Echo, add, call
from tests.agents.setups import SIZES, agent_config, play, scripted_config
from tests.harness import distance, on_two_hosts, run_ours, start
from tests.stages.plain_torch import PlainOnline, sampled, whiten
from tests.tiny import END, load_torch, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
TOKENS = ("prompt_ids", "completion_ids", "completion_mask", "logprobs")


def step_with(zoo, folder, agent, count=1, *, seconds=0.0, tokens=3, **rollout):
    """One step in which each reply takes so long and has so many tokens. Also gives the engine's requests."""
    settings = scripted_config(zoo, folder, count, rollout={"agent": agent} | rollout, rewards=[])
    stage, requests = start(settings)[0], []

    async def sample(request):
        requests.append(request)
        ids = [*[70 + len(requests) % 50] * (tokens - 1), END][: request.limit]
        await asyncio.sleep(seconds)
        return Result(ids, [0.0] * len(ids), "stop" if ids[-1] == END else "length")

    stage.collector.engine.sample = sample
    with stage.running():
        return stage.step(1), requests


def branches_of(line):
    return [line, *line.get("branches", ())]


@pytest.mark.slow
def test_an_agent_s_episodes_are_those_of_the_same_task_built_in(zoo, tmp_path, log_lines):
    """Bit for bit, through the real sampler, though the agent asks for another temperature."""
    found = []
    for played_by in ({"environment": Echo}, {"agent": echo}):
        rollout = played_by | {"stop_token_ids": None, "max_new_tokens": 8}
        gradients, steps, _ = run_ours(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout))
        lines = [[line[name] for name in (*TOKENS, "reward")] for outcome, *_ in steps for line in outcome.samples]
        found.append((lines, gradients["actor"][-1]))
    assert found[0][0] == found[1][0]
    assert distance(found[0][1], found[1][1]) < 1e-5
    assert (steps[-1][0].metrics["episode/branches"], steps[-1][0].metrics["episode/turns"]) == (1, 3)
    assert sum("The agent echo sets temperature" in line for line in log_lines) == 1


@pytest.mark.parametrize("kind", [config.GRPO, config.PPO])
def test_each_branch_is_trained_on_once_with_its_episode_s_reward(zoo, tmp_path, kind):
    options = {"gamma": 0.9, "gae_lambda": 0.8, "normalize_rewards": False} if kind is config.PPO else {}
    settings = agent_config(kind, zoo, tmp_path, rollout={"agent": delegate}, steps=1, kl=config.KL(0.0), **options)
    gradients, [(outcome, *_)], _ = run_ours(settings)
    plain, lines = PlainOnline(settings), outcome.samples
    assert (outcome.metrics["episode/branches"], outcome.metrics["episode/turns"]) == (4, 5)
    assert outcome.metrics["reward/agent/helped"] > 0

    logprobs, advantages = [], []
    for index, line in enumerate(lines):
        [fork] = [branch for branch in line["branches"] if branch["messages"][-2]["content"] == "less"]
        seen = line["prompt_ids"] + line["completion_ids"][: line["completion_mask"].index(0)]
        assert fork["prompt_ids"][: len(seen)] == seen
        for branch in branches_of(line):
            logprobs.append(plain.policy(plain.actor.model, branch)[0])
            np.testing.assert_allclose(
                sampled(torch.tensor(branch["logprobs"]), branch), logprobs[-1].detach(), atol=1e-4
            )
            rewards = torch.zeros(len(logprobs[-1]))
            if kind is config.PPO:
                rewards[-1] = plain.final_reward(line)
                advantages.append(plain.gae(rewards, plain.values(branch).detach()))
            else:
                advantages.append(rewards + plain.group_advantage(index, dict(enumerate(x["reward"] for x in lines))))
    advantages = whiten(advantages) if kind is config.PPO else advantages
    plain.actor.update(-(torch.cat(logprobs) * torch.cat(advantages)).mean())
    assert distance(gradients["actor"][0], plain.actor.gradients[0]) < 1e-3


def test_a_tool_loop_is_one_branch_and_a_limit_costs_the_lowest_reward(zoo, tmp_path, log_lines):
    scripts = [[call("add", a=1, b=2), "ok"], ["no"], [call("add", a=1)] * 3, ["unforeseen"]]
    found = []
    for played_by in ({"tools": [add]}, {"agent": use_tools}):
        settings = scripted_config(zoo, tmp_path, 2, rollout=played_by | {"max_turns": 2, "prompts_per_step": 2})
        settings = replace(settings, rewards=[lambda completions: [len(each) for each in completions]])
        lines = play(settings, scripts).samples
        found.append(sorted([line[name] for name in TOKENS] for line in lines))
    assert found[0] == found[1]
    outcomes = [(line["stop_reason"], line["rewards"].get("agent"), line["rewards"].get("function")) for line in lines]
    assert outcomes == [("stop", 1, 3), ("stop", -2, 1), ("max_turns", -2, 3), ("error", None, None)]
    assert [message["role"] for message in lines[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    reason = lines[2]["extra"]["agent/stopped"]
    assert "after `max_turns` had refused a call" in reason and "BadRequestError" in reason
    assert sum(reason in line for line in log_lines) == 1


@pytest.mark.slow
def test_an_agent_that_fails_ends_only_its_own_episode(zoo, tmp_path):
    troubles = ["raise", "hang", "exit", "silence", "nonsense", *[None] * 6]
    keys = []

    def agent(base_url, api_key, prompt):
        trouble = troubles.pop()
        keys.append(api_key)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            if trouble != "silence":
                client.chat.completions.create(model="actor", messages=prompt)
        if trouble == "raise":
            raise OSError("The disk is gone.")
        if trouble == "exit":
            sys.exit(1)
        time.sleep(30 if trouble == "hang" else 0)
        return "high" if trouble == "nonsense" else 1.0

    outcome, _ = step_with(zoo, tmp_path, agent, len(troubles), seconds=2.5, tool_timeout=2)  # Waiting is not hanging.
    causes = " ".join(line["extra"]["environment/failure"] for line in outcome.samples if math.isnan(line["reward"]))
    for cause in ("OSError: The disk", "no answer within 2 s", "SystemExit", "got no reply", "gave 'high'"):
        assert causes.count(cause) == 1
    assert (outcome.metrics["episode/failed"], outcome.metrics["reward/agent"], len(set(keys))) == (5, 1, 11)


def test_a_blocking_client_in_an_async_agent_is_named_at_once(zoo, tmp_path):
    async def agent(base_url, api_key, prompt):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, timeout=3, max_retries=0)
        client.chat.completions.create(model="actor", messages=prompt)

    began = time.monotonic()
    with pytest.raises(UserError, match=r"blocks the event loop .* use an async client"):
        step_with(zoo, tmp_path, agent, 100, tool_timeout=0.5)
    assert time.monotonic() - began < 25


def test_a_retry_gets_the_same_reply_and_a_key_ends_with_its_episode(zoo, tmp_path):
    replies, ended = [], []

    async def agent(base_url, api_key, prompt):
        client = Client(base_url, api_key, max_retries=0)
        if not ended:
            ended.append(client)
            await client.say(prompt)
            with pytest.raises(openai.APITimeoutError):
                await client.say([user("never read")], timeout=0.1)
            return 0
        replies.append(await Client(base_url, api_key, timeout=0.3, max_retries=9).say(prompt))  # The client's own.
        with pytest.raises(openai.APITimeoutError):
            await client.say([user("again")], timeout=0.2)
        replies.extend([await client.say([user("again")]), await client.say([user("again")])])
        with pytest.raises(openai.AuthenticationError):
            await ended[0].say(prompt)
        return 1

    outcome, requests = step_with(zoo, tmp_path, agent, 2, seconds=0.5)
    assert [line["reward"] for line in outcome.samples] == [0, 1]
    assert (len(requests), outcome.metrics["episode/unread_replies"]) == (5, 1)
    assert [[branch["messages"][-1]["content"] for branch in branches_of(line)] for line in outcome.samples][1] == [
        reply["content"] for reply in replies
    ]
    assert replies[1] != replies[2] and "branches" not in outcome.samples[0]


def test_the_limits_bound_all_calls_together_and_a_full_context_can_be_compacted(zoo, tmp_path):
    async def agent(base_url, api_key, prompt):
        client = Client(base_url, api_key)
        first = await client(prompt, max_tokens=2)
        assert first.finish_reason == "length"
        with pytest.raises(openai.BadRequestError) as full:
            await client.say([*prompt, first.message, user("cat " * 40)])
        assert full.value.code == "context_length_exceeded"
        outcomes = await asyncio.gather(*(client.say([user(str(n))]) for n in range(6)), return_exceptions=True)
        assert sum("max_episode_tokens" in str(outcome) for outcome in outcomes) == 1
        return 1

    outcome, requests = step_with(
        zoo, tmp_path, agent, seconds=0.05, tokens=9, max_new_tokens=12, max_episode_tokens=40
    )
    [line] = outcome.samples
    assert (line["reward"], line["stop_reason"]) == (1, "max_episode_tokens")
    assert [len(branch["completion_ids"]) for branch in branches_of(line)] == [2, 9, 9, 9, 9, 2]
    assert len({request.seed for request in requests}) == 6


def test_an_episode_is_unfinished_if_a_limit_of_the_run_has_ended_it(zoo, tmp_path):
    async def beside_an_overlong_one(client, prompt):
        await asyncio.gather(client.say([user("cat " * 900)]), client.say(prompt))

    ways = [
        lambda client, prompt: client.say(prompt, max_tokens=7),
        lambda client, prompt: client.say(prompt, max_tokens=8),
        beside_an_overlong_one,
    ]

    async def agent(base_url, api_key, prompt):
        way, client = ways.pop(0), Client(base_url, api_key)
        await client.say(prompt)
        await way(client, prompt)
        return 1

    lines = step_with(zoo, tmp_path, agent, 3, seconds=0.5, tokens=9, max_new_tokens=8)[0].samples
    expected = [("stop", 1), ("length", 1), ("max_episode_tokens", 0)]
    assert [(line["stop_reason"], line["reward"]) for line in lines] == expected


def test_rewards_see_the_whole_conversation_of_an_agent_that_rewrites_it(zoo, tmp_path):
    seen = []

    async def agent(base_url, api_key, prompt):
        client = Client(base_url, api_key)
        first = await client.say(prompt)
        await client.say([*prompt, first | {"content": first["content"].upper()}, user("more")])

    def reward(completions):
        seen.extend(completions)
        return [1]

    outcome = play(scripted_config(zoo, tmp_path, 1, rollout={"agent": agent}, rewards=[reward]), [["one", "two"]])
    assert outcome.metrics["episode/branches"] == 2
    assert [message["content"] for message in seen[0]] == ["ONE", "more", "two"]


def test_a_row_needs_no_prompt_if_its_agent_makes_one(zoo, tmp_path):
    seen = []

    async def agent(base_url, api_key, city, question=None):
        await Client(base_url, api_key).say([user(question or f"Where is {city}?")])

    def reward(prompts, city):
        seen.extend(zip(city, prompts, strict=True))
        return [1] * len(city)

    (tmp_path / "cities.csv").write_text("City,kind\nOslo,text\nLima,input\nRome,text\nPune,text\n")
    data = [config.Source(str(tmp_path / "cities.csv")), config.Source([{"city": "Bern", "question": "Is it far?"}])]
    rollout = {"agent": agent, "prompts_per_step": 8}
    settings = scripted_config(zoo, tmp_path, 1, rollout=rollout, data=data, rewards=[reward])
    lines = play(settings, [["ok"]]).samples
    expected = {city: [user(f"Where is {city}?")] for city in ("Oslo", "Lima", "Rome", "Pune")}
    assert dict(seen) == expected | {"Bern": "Is it far?"}
    assert {line["messages"][0]["content"] for line in lines} >= {"Where is Oslo?", "Is it far?"}
    assert "3 to train on, 1 held out" in preview(replace(settings, data=data[:1], eval_fraction=0.25))
    with pytest.raises(UserError, match="no known layout"):
        preview(replace(settings, rollout=replace(settings.rollout, agent=echo), data=[{"city": "Oslo"}]))
    with pytest.raises(UserError, match="unknown role"):
        preview(replace(settings, data=[{"city": "Oslo", "messages": [{"role": "usr", "content": "Hi"}]}]))


def test_a_source_that_lacks_its_agent_s_column_is_refused_at_the_start(zoo, tmp_path):
    data = [config.Source([{"city": "Oslo"}]), config.Source([{"town": "Lima"}])]
    with pytest.raises(UserError, match="needs 'city'"):
        start(scripted_config(zoo, tmp_path, 1, rollout={"agent": lambda city: None}, data=data))


@pytest.mark.slow
def test_1024_episodes_wait_at_once(zoo, tmp_path):
    settings = scripted_config(zoo, tmp_path, 1024, rollout={"agent": use_tools}, rewards=[])
    stage, everyone = start(settings)[0], asyncio.Barrier(1024)

    async def sample(request):
        await asyncio.wait_for(everyone.wait(), 120)
        ids = [*stage.actor.model.folder.tokenizer.encode("ok"), END]
        return Result(ids, [0.0] * len(ids), "stop")

    stage.collector.engine.sample = sample
    with stage.running():
        episodes = stage.collector.collect(1, stage.counters)[0].episodes
    assert [episode.rewards for episode in episodes] == [{"agent": 1}] * 1024


@pytest.mark.slow
def test_a_policy_samples_an_agent_and_reads_all_its_branches(zoo, tmp_path):
    model = zoo(**SIZES)
    policy = jaxrlhf.Policy(model, tmp_path, max_tokens=128, microbatch_tokens=128)
    try:
        episodes = policy.sample([[user("red")]], samples=2, max_new_tokens=5, agent=delegate)
        logprobs = policy.logprobs(episodes)
        loss = policy.forward_backward(episodes, [1, np.ones_like(logprobs[1])], loss="cross_entropy", average="sum")
    finally:
        policy.close()
    for episode, found in zip(episodes, logprobs, strict=True):
        assert len(episode.branches) == 3 and episode.reward == episode.rewards["agent"]
        assert episode.completion.strip() == episode.branches[-1]["messages"][-1]["content"]
        expected = [value for branch in branches_of(episode.as_line()) for value in branch["logprobs"]]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert loss["loss"] == pytest.approx(-np.concatenate(logprobs).sum(), rel=1e-4)


@pytest.mark.slow
def test_a_run_with_overlap_and_evaluation_keeps_the_branches(zoo, tmp_path):
    rollout = {"agent": delegate, "extra_prompts": 3}
    settings = agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, steps=3, eval_fraction=0.2)
    jaxrlhf.run(settings)
    lines = [line for file in sorted((tmp_path / "run/rollouts").glob("step*")) for line in read_jsonl(file)]
    assert len({line["group"] for line in lines}) == 9
    assert all(set(branch) == {*TOKENS, "messages"} for line in lines for branch in line["branches"])
    metrics = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert not any(line.get("episode/failed") for line in metrics) and "eval/reward" in metrics[-1]


@pytest.mark.slow
def test_episodes_that_carry_over_do_not_keep_an_evaluation_from_the_agent_s_semaphore(zoo, tmp_path):
    places = asyncio.Semaphore(4)

    async def agent(base_url, api_key, prompt):
        async with places:
            return await echo(base_url, api_key, prompt)

    def second_step_evaluated(name, **rollout):
        frozen = config.Model(zoo(**SIZES), optimizer=config.Optimizer(1e-30))
        options = {"actor": frozen, "run_dir": tmp_path / name, "eval_fraction": 0.2, "eval_every": 1}
        jaxrlhf.run(agent_config(config.GRPO, zoo, tmp_path, rollout={"agent": agent} | rollout, **options))
        assert not any(line["episode/failed"] or line["eval/failed"] for line in jaxrlhf.read_metrics(tmp_path / name))
        return [line["completion_ids"] for line in read_jsonl(tmp_path / name / "evaluations/step_000002.jsonl")]

    assert second_step_evaluated("overlap", extra_prompts=3, tool_timeout=30) == second_step_evaluated("plain")


@pytest.mark.slow
def test_distillation_through_an_agent_without_a_reward_keeps_the_step_nearest_to_the_teacher(zoo, tmp_path):
    async def agent(base_url, api_key, prompt):
        await Client(base_url, api_key).say(prompt)

    options = {"eval_fraction": 0.2, "eval_every": 1, "checkpoint": config.Checkpoint(keep_best=True)}
    teacher = zoo(seed=1, **SIZES)
    jaxrlhf.run(agent_config(config.Distill, zoo, tmp_path, rollout={"agent": agent}, teacher=teacher, **options))
    nearest = min(jaxrlhf.read_metrics(tmp_path / "run"), key=lambda line: line["eval/teacher/kl"])
    assert CheckpointFolder(RunFolder(str(tmp_path / "run")).checkpoints).choose_step("best") == nearest["step"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_each_serve_their_own_episodes(zoo, tmp_path):
    settings = agent_config(config.GRPO, zoo, tmp_path, rollout={"agent": delegate}, steps=1)
    statuses, messages = on_two_hosts(tmp_path, settings)
    assert statuses == [0, 0], messages
    model = load_torch(settings.actor.path)
    lines = [line for file in (tmp_path / "run/rollouts").glob("step*") for line in read_jsonl(file)]
    assert [len(line["branches"]) for line in lines] == [3] * 9
    for branch in (branch for line in lines for branch in branches_of(line)):
        expected = PlainOnline(settings).policy(model, branch)[0].detach()
        np.testing.assert_allclose(sampled(torch.tensor(branch["logprobs"]), branch), expected, atol=1e-4)

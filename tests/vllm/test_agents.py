"""Episodes of several turns through real servers."""

import re

import pytest

from jaxrlhf import config
from jaxrlhf.data.reasoning import ReasoningStyle
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.stop_strings import StopStrings, StopWatch
from jaxrlhf.engines.vllm.server import Sampling
from tests.agents.checks import assert_granite_uses_its_tool
from tests.agents.clients import delegate
from tests.agents.helpers import Echo
from tests.harness import OPTIMIZER, online_config, phrases
from tests.stages.following import run_ours, run_plain, worst_distance
from tests.tiny import make_tokenizer
from tests.vllm.helpers import attached, model

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


def test_turns_and_stop_strings_on_two_servers(zoo, tmp_path, tied_pair):
    rollout = {"engine": attached(*tied_pair), "environment": Echo, "stop": ["e", "s"], "stop_token_ids": [0]}
    rollout |= {"max_new_tokens": 30, "max_episode_tokens": 100}
    actor, rows = config.Model(model(zoo, tied=True), optimizer=OPTIMIZER), [{"prompt": p} for p in phrases(10)]
    settings = online_config(config.GRPO, zoo, tmp_path, rollout=rollout, actor=actor, data=rows, rewards=[])
    gradients, steps, _ = run_ours(settings)
    assert worst_distance(gradients, run_plain(settings, steps)) < 1e-3
    outcome, tokenizer = steps[-1][0], make_tokenizer()
    assert outcome.metrics["episode/turns"] > 2 and outcome.metrics["sampler/logprob_gap_max"] < 1e-3
    for line in outcome.samples:
        first = line["completion_ids"][: [*line["completion_mask"], 0].index(0)]
        assert not {"e", "s"} & set(tokenizer.decode(first[:-1]))
        assert {"e", "s"} & set(tokenizer.decode(first)) or len(first) == 30


def test_an_agent_s_branches_on_two_servers(zoo, tmp_path, tied_pair):
    rollout = {"engine": attached(*tied_pair), "agent": delegate, "max_episode_tokens": 80}
    actor, rows = config.Model(model(zoo, tied=True), optimizer=OPTIMIZER), [{"prompt": p} for p in phrases(10)]
    settings = online_config(config.GRPO, zoo, tmp_path, rollout=rollout, actor=actor, data=rows, rewards=[])
    metrics = run_ours(settings)[1][-1][0].metrics
    assert (metrics["episode/branches"], metrics["episode/turns"], metrics["episode/failed"]) == (4, 5, 0)
    assert metrics["sampler/logprob_gap_max"] < 1e-3


def test_a_mix_of_tasks_on_two_servers(zoo, tmp_path, tied_pair):
    rows = [{"prompt": text} for text in phrases(6)]
    data = [
        config.Source(rows[:3], label="short", max_new_tokens=2),
        config.Source(rows[3:], label="game", environment=Echo, rewards=[], max_episode_tokens=100),
    ]
    actor, rollout = config.Model(model(zoo, tied=True), optimizer=OPTIMIZER), {"engine": attached(*tied_pair)}
    settings = online_config(config.GRPO, zoo, tmp_path, rollout=rollout, actor=actor, data=data)
    gradients, steps, _ = run_ours(settings)
    assert worst_distance(gradients, run_plain(settings, steps)) < 1e-3
    metrics = steps[-1][0].metrics
    assert metrics["source/short/completion/length"] <= 2 < metrics["source/game/episode/turns"]
    assert metrics["source/short/reward"] == metrics["reward/odd_share"] and metrics["sampler/logprob_gap_max"] < 1e-3


def test_a_stop_string_waits_for_the_reasoning_to_end(tied_pair):
    """A random model never writes `</think>`, so here "e" stands for it."""
    tokenizer = Tokenizer(make_tokenizer())
    strings = StopStrings(["a", "o"], tokenizer)
    strings.style = ReasoningStyle(re.compile("(?P<open>s)|e"), ("e",))
    sampling, prompt, waits = Sampling(stop_strings=strings), tokenizer.encode("red cat"), 0
    for seed in range(24):
        result = tied_pair[0].complete(Request(prompt, seed << 8, 1.0, 60), sampling)
        end = StopWatch(strings, prompt).add(result.ids)
        assert (len(result.ids), result.stop_reason) == ((end, "stop") if end else (60, "length"))
        waits += bool(end and {"a", "o"} & set(tokenizer.decode(result.ids[:-1])))
        body = {"prompt": prompt + result.ids, "max_tokens": 1, "prompt_logprobs": 0}
        scored = tied_pair[0].call("POST", "/v1/completions", body)["choices"][0]["prompt_logprobs"][len(prompt) :]
        expected = [each[str(id_)]["logprob"] for id_, each in zip(result.ids, scored, strict=True)]
        assert result.logprobs == pytest.approx(expected, abs=1e-3)
    assert waits > 2


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_real_granite_calls_a_tool_and_uses_the_result(tmp_path, vllm_python):
    flags = ["--enforce-eager", "--kv-cache-memory-bytes", "268435456"]
    assert_granite_uses_its_tool(config.VLLM(python=vllm_python, arguments=flags), tmp_path)

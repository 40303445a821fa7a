"""Code and models that others wrote, unchanged."""

import sys
from dataclasses import replace

import datasets
import pytest
import transformers
import trl
from mcp.server import MCPServer

from jaxrlhf import UserError, config
from jaxrlhf.config.describing import settings_of
from jaxrlhf.config.loading import load_config
from jaxrlhf.storage.record import make_record
from tests.agents.checks import assert_granite_uses_its_tool
from tests.agents.helpers import Counter, add, call
from tests.agents.setups import play, results_of, scripted_config

pytestmark = pytest.mark.usefixtures("few_devices")
SERVER = """
import os
from mcp.server import MCPServer
server = MCPServer("test")
@server.tool()
def divide(a: int, b: int) -> float:
    return a / b if a else os._exit(1)
server.run()
"""


def test_an_mcp_server_in_this_process(zoo, tmp_path):
    server = MCPServer("test")

    @server.tool()
    def divide(a: int, b: int) -> float:
        """Divides."""
        return a / b

    scripts = [[call("divide", a=3, b=2) + call("add", a=1), "ok"], [call("divide", a=1, b=0), "ok"]]
    outcome = play(scripted_config(zoo, tmp_path, 2, rollout={"tools": [config.MCP(server), add]}), scripts)
    assert results_of(outcome.samples[0]) == ["1.5", "1"]
    assert results_of(outcome.samples[1])[0].startswith("Error: ")
    assert outcome.metrics["tools/errors"] == 0.5


def test_an_mcp_server_that_is_started_by_a_command_and_dies(zoo, tmp_path):
    server = config.MCP([sys.executable, "-c", SERVER], env={"REGION": "planted"})
    settings = scripted_config(zoo, tmp_path, 2, rollout={"tools": [server]})
    assert "planted" not in str([make_record(settings, {}), *settings_of(settings)])
    lines = play(settings, [[call("divide", a=3, b=2), call("divide", a=0, b=1)], ["ok"]]).samples
    assert (results_of(lines[0]), lines[0]["stop_reason"]) == (["1.5"], "error")
    assert "connection to the MCP server" in lines[0]["extra"]["environment/failure"]
    with pytest.raises(UserError, match="Cannot list the tools"):
        play(scripted_config(zoo, tmp_path, 2, rollout={"tools": [config.MCP("no-such-program --serve")]}), [])


@pytest.mark.slow
def test_the_shipped_textarena_game(zoo, tmp_path):
    game = load_config("textarena").rollout.environment
    rollout = {"environment": game, "max_turns": 2, "max_prompt_tokens": 600, "max_episode_tokens": 400}
    actor = zoo(max_position_embeddings=1024)
    settings = scripted_config(zoo, tmp_path, 21, rollout=rollout, actor=actor, rewards=[])
    lines = play(settings, [[f"[{guess}]", "pass"] for guess in range(21)]).samples
    [secret] = [guess for guess, line in enumerate(lines) if line["reward"] == 1]
    for guess, line in enumerate(lines):
        hint = "invalid" if not guess else "higher" if guess < secret else "lower"
        assert len(line["messages"]) == 2 if guess == secret else hint in line["messages"][2]["content"]


@pytest.mark.slow
def test_the_same_tool_and_environment_give_the_same_episode_in_trl(zoo, tmp_path, monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": "Go."}], "goal": 3}]
    scripts = [[call("add", a=1, b=2), call("increase", by=3), "ok"], [call("increase", by=1), "no"]]
    settings = scripted_config(zoo, tmp_path, 2, rollout={"tools": [add], "environment_factory": Counter}, rows=rows)
    ours, theirs = play(replace(settings, rewards=[]), scripts).samples, []

    def recording(completions, completion_ids, environments, **_):
        theirs.extend(zip(completions, completion_ids, (each.get_reward() for each in environments), strict=True))
        return [0.0] * len(completions)

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.actor.path)
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    calls |= {"transform": {"type": "function", "function": "{content}"}}
    fields = {"tool_calls": calls, "content": {"close": "<|end|>"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 1, "max_completion_length": 400}
    options = trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **sizes)
    trainer = trl.GRPOTrainer(
        settings.actor.path,
        recording,
        options,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        tools=[add],
        environment_factory=Counter,
    )
    rounds, generate = [[s[n] for s in scripts if n < len(s)] for n in range(3)], trainer._generate_single_turn

    def as_scripted(prompts, *others, **named):
        assert len(rounds) < 3 or prompts[0] == ours[0]["prompt_ids"]
        said = [tokenizer.encode(text + "<|end|>", add_special_tokens=False) for text in rounds.pop(0)]
        return said, *generate(prompts, *others, **named)[1:]

    trainer._generate_single_turn = as_scripted
    trainer.train()
    assert [(line["messages"][1:], line["completion_ids"], line["reward"]) for line in ours] == [
        ([{"content": ""} | message for message in messages], ids, reward) for messages, ids, reward in theirs
    ]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_real_granite_calls_a_tool_and_uses_the_result(tmp_path):
    assert_granite_uses_its_tool(config.JaxSampler(), tmp_path)

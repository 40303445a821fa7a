"""The life of an environment, and what its failures cost. No model takes part."""

import asyncio
import gc
import sqlite3
import sys
import threading

import pytest

from jaxrlhf import Step, UserError, config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.turn_reader import Call
from jaxrlhf.data.turns import Turn
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.runtime import runner

PROMPT = Prompt([1], "Go.", None, {})
KEY = "sk-" + "planted1" * 4


def together(*coroutines):
    return [future.result(20) for future in [runner.start(coroutine) for coroutine in coroutines]]


def begin(environments, count):
    sessions = [environments.session(PROMPT) for _ in range(count)]
    return sessions, together(*(session.reset(PROMPT, seed) for seed, session in enumerate(sessions)))


def says(text, *calls):
    return Turn(text, {"role": "assistant", "content": text}, calls)


def test_a_step_that_is_cancelled_blocks_or_leaks_fails_only_its_episode():
    release = threading.Event()

    class Game:
        async def step(self, message):
            await asyncio.sleep(0)
            if message["content"] == "cancel":
                raise asyncio.CancelledError
            if message["content"] == "block":
                release.wait(30)
            if message["content"] == "leak":
                raise ConnectionError(f"401 for {KEY}")
            await asyncio.sleep(0.01)
            return Step("On.", 1)

    with (environments := Environments(config.Rollout(environment=Game, tool_timeout=0.3))).running():
        sessions, texts = begin(environments, 4)[0], ["cancel", "block", "leak", "fine"]
        cancelled, blocked, leaked, fine = together(*map(lambda s, text: s.answer(says(text)), sessions, texts))
        release.set()
    assert "CancelledError" in cancelled.failure and "in step: raise asyncio" in cancelled.failure
    assert "no answer within 0.3 s" in blocked.failure and "in step: release.wait(30)" in blocked.failure
    assert "401 for [redacted]" in leaked.failure
    assert (fine.failure, fine.reward) == ("", 1)


@pytest.mark.parametrize("hanging", [range(200), [1, 3, 5, 7]])
def test_resets_are_given_up_only_when_none_succeeds(hanging, log_lines):
    release, tried = threading.Event(), []

    class Remote:
        step = print

        def reset(self, seed):
            tried.append(seed)
            if len(tried) - 1 in hanging:
                release.wait(30)

    with (environments := Environments(config.Rollout(environment=Remote, tool_timeout=0.2))).running():
        failures = [answer.failure for answer in begin(environments, 40)[1] if answer.failure]
        release.set()
    assert all("in reset: release.wait(30)" in failure for failure in failures)
    assert (len(failures), len(tried) <= 4) == ((4, False) if len(hanging) == 4 else (40, True))
    assert sum("No episode has begun" in line for line in log_lines) == 1


def test_every_environment_is_closed_once_and_only_after_its_last_call(log_lines):
    release, made, closed = threading.Event(), [], []

    class Slow:
        def __init__(self):
            made.append(self)
            self.is_stepping = False
            if len(made) == 2:
                release.wait(30)

        def step(self, message):
            self.is_stepping = True
            release.wait(30)
            self.is_stepping = False

        def close(self):
            closed.append((made.index(self), self.is_stepping))
            if self is made[-1] and len(made) == 4:
                raise OSError("The port is busy.")

    with (environments := Environments(config.Rollout(environment=Slow, tool_timeout=0.2))).running():
        assert "no answer" in begin(environments, 1)[1][0].failure
        [stepping], _ = begin(environments, 1)
        begin(environments, 1)
        assert "no answer" in together(stepping.answer(says("")))[0].failure
        environments.recycle()
        assert closed == [(0, False), (3, False)]
        release.set()
    assert sorted(closed) == [(number, False) for number in range(4)]
    assert any("could not be closed. Slow.close failed: OSError: The port is busy." in line for line in log_lines)


@pytest.mark.parametrize("setting", ["environment", "environment_factory"])
def test_an_environment_stays_in_the_thread_that_made_it_which_ends_with_it(setting):
    threads = []

    class Database:
        def __init__(self):
            threads.append(threading.current_thread())
            self._connection = sqlite3.connect(":memory:")

        def reset(self):
            assert threading.current_thread() in threads  # SQLite goes by a thread's id, which is used again.
            return str(self._connection.execute("select 7").fetchone()[0])

        def step(self, message: str):
            """Never called.

            Args:
                message: Any.
            """

    with (environments := Environments(config.Rollout(**{setting: Database}))).running():
        for _ in range(2):
            assert [answer.observation for answer in begin(environments, 3)[1]] == ["7"] * 3
            environments.recycle()
    assert len(threads) == {"environment": 7, "environment_factory": 3}[setting]
    del environments
    gc.collect()
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_method_that_hangs_does_not_hold_up_the_next():
    release = threading.Event()

    class Shell:
        def reset(self): ...

        def run(self, hangs: bool) -> str:
            """Runs.

            Args:
                hangs: Whether to hang.
            """
            return str(hangs and release.wait(30))

    with (environments := Environments(config.Rollout(environment_factory=Shell, tool_timeout=0.2))).running():
        [session], _ = begin(environments, 1)
        [answer] = together(session.answer(says("", Call("run", {"hangs": True}), Call("run", {"hangs": False}))))
        release.set()
    assert [result["content"] for result in answer.observation] == ["Error: run gave no answer within 0.2 s", "False"]


@pytest.mark.parametrize(("is_legacy", "reward"), [(False, "None"), (True, "nan")])
def test_a_reward_of_none_takes_the_score_away_only_in_a_run_of_an_earlier_release(is_legacy, reward):
    class Game:
        def step(self, message):
            return Step("On.", None)

    with (environments := Environments(config.Rollout(environment=Game), is_legacy=is_legacy)).running():
        [session], _ = begin(environments, 1)
        assert str(together(session.answer(says("")))[0].reward) == reward


def test_math_verify_works_in_a_step():
    import math_verify

    class Checker:
        def step(self, message):
            is_right = math_verify.verify(math_verify.parse("$1/2$"), math_verify.parse(message["content"]))
            return Step(None, is_right, done=True)

    with (environments := Environments(config.Rollout(environment=Checker))).running():
        [session], _ = begin(environments, 1)
        assert together(session.answer(says("$0.5$")))[0].reward == 1


def test_a_tools_exception_reaches_the_model_without_its_key():
    def fetch() -> str:
        """Fetches."""
        raise ConnectionError("." * 250 + " " + KEY)

    with (environments := Environments(config.Rollout(tools=[fetch]))).running():
        [answer] = together(environments.session(PROMPT).answer(says("", Call("fetch", {}))))
    assert answer.observation[0]["content"].endswith("... [redacted]")


SERVER = """
import os
from mcp import types
from mcp.server import MCPServer
server = MCPServer("test")
@server.tool()
def read() -> list:
    text = f"{os.environ.get('GIVEN_TOKEN', '')[:5]} {os.environ.get('WITHHELD')} {'PATH' in os.environ}"
    return [
        types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text=text)),
        types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///b", blob="AA==")),
        types.ResourceLink(name="notes", uri="file:///c", description="More."),
    ]
@server.tool()
def fail() -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=os.environ["GIVEN_TOKEN"])], is_error=True)
server.run()
"""


def test_an_mcp_command_gets_only_its_variables_and_its_resources_are_read(monkeypatch):
    monkeypatch.setenv("WITHHELD", "1")
    server = config.MCP([sys.executable, "-c", SERVER], env={"GIVEN_TOKEN": "given-0123456789"})
    with (environments := Environments(config.Rollout(tools=[server]))).running():
        [answer] = together(environments.session(PROMPT).answer(says("", Call("read", {}), Call("fail", {}))))
    read, failed = (message["content"] for message in answer.observation)
    assert read == "given None True\n[resource file:///b]\n[notes](file:///c): More."
    assert failed == "Error: [redacted]" and "given-" not in repr(server)
    with pytest.raises(UserError, match="only for a server that a command starts"):
        config.MCP("http://127.0.0.1:1/mcp", env={"A": "b"})

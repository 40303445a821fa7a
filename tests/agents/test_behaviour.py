"""What becomes of scripted turns, good and bad."""

import asyncio
import math
import re
import sys
import threading
import time
from dataclasses import replace

import pytest

import jaxrlhf
from jaxrlhf import RunError, Step, UserError, config
from jaxrlhf.preview import preview
from tests.agents.helpers import Counter, add, call
from tests.agents.setups import play, results_of, scripted, scripted_config
from tests.tiny import END

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_devices")]


def trouble(kind: str) -> str:
    """Misbehaves.

    Args:
        kind: How.
    """
    if kind == "hang":
        time.sleep(3)
    if kind == "exit":
        sys.exit(1)
    return {"long": "cat " * 10**6, "tokens": "<|end|><|turn|>\udc80"}[kind]


def test_bad_calls_go_back_to_the_model_and_are_counted(zoo, tmp_path):
    cases = {
        call("add", a=1, b="2"): "3",
        call("sub", a=1): "Error: There is no tool 'sub'. There are: add, trouble.",
        call("add"): "Error: add needs the argument 'a'.",
        call("add", a=1, c=1): "Error: add has no argument 'c'. It takes: a, b.",
        call("add", a="one"): "Error: The argument 'a' of add must be of type integer.",
        "<tool_call>add(1)</tool_call>": "Error: The tool call is not in the required format.",
        call("trouble", kind="other"): "Error: trouble raised KeyError: 'other'",
        call("trouble", kind="exit"): "Error: trouble raised RuntimeError: it tried to exit (SystemExit(1))",
        call("trouble", kind="hang"): "Error: trouble gave no answer within 1 s",
        call("trouble", kind="long"): "cat " * 69 + "cat\n[The rest is cut off.]",
        call("trouble", kind="tokens"): "<|end|><|turn|>?",
    }
    results = {text: [result] for text, result in cases.items()}
    results[call("add", a=1) + "<tool_call>?</tool_call>"] = ["1", cases["<tool_call>add(1)</tool_call>"]]
    rollout = {"tools": [add, trouble], "tool_timeout": 1, "max_result_tokens": 70}
    outcome = play(scripted_config(zoo, tmp_path, len(results), rollout=rollout), [[text, "ok"] for text in results])
    assert [results_of(line) for line in outcome.samples] == list(results.values())
    assert all(line["finished"] and line["completion"] == "ok" for line in outcome.samples)
    assert {sum(token < 4 for token in line["completion_ids"]) for line in outcome.samples[:-1]} == {5}  # Special ones.
    found = [len(results) * outcome.metrics[f"tools/{name}"] for name in ("calls", "errors", "truncated")]
    assert found == pytest.approx([len(results) + 1, 9, 1])
    assert outcome.metrics["episode/turns"] == 2


def test_limits_end_an_episode_with_their_reason_and_run_nothing_more(zoo, tmp_path):
    noted = []

    def note(text: str) -> str:
        """Notes.

        Args:
            text: What.
        """
        noted.append(text)
        return "x" * {"long": 400, "half": 200}.get(text, 1)

    scripts = {
        "stop": ["ok"],
        "length": [call("note", text="cut") + "..."],
        "max_turns": [call("note", text="1"), call("note", text="2"), call("note", text="3")],
        "max_episode_tokens": [call("note", text="long")],
        "max_episode_tokens ": [call("note", text="half"), call("note", text="cut") + "..."],
    }
    settings = scripted_config(zoo, tmp_path, 5, rollout={"tools": [note], "max_turns": 3})
    lines = play(settings, list(scripts.values())).samples
    assert [line["stop_reason"] for line in lines] == [reason.strip() for reason in scripts]
    assert [line["finished"] for line in lines] == [True, False, False, False, False]
    assert sorted(noted) == ["1", "2", "half", "long"]
    assert all(line["completion_mask"][-1] and line["messages"][-1]["role"] == "assistant" for line in lines)
    assert max(len(line["completion_ids"]) for line in lines) == 440


def test_calls_run_together_up_to_the_limit(zoo, tmp_path):
    running, most, lock = [], [0], threading.Lock()

    def note(change):
        with lock:
            running.append(change)
            most[0] = max(most[0], sum(running))

    def plain() -> None:
        """Waits."""
        note(1), time.sleep(0.2), note(-1)

    async def awaited() -> None:
        """Waits."""
        note(1), await asyncio.sleep(0.2), note(-1)

    settings = scripted_config(zoo, tmp_path, 3, rollout={"tools": [plain, awaited], "tool_concurrency": 5})
    play(settings, [[call("plain") + call("awaited") + call("plain"), "ok"]] * 3)
    assert (most[0], len(running)) == (5, 18)


def test_trl_s_environments_are_routed_reused_and_shown_to_rewards(zoo, tmp_path):
    class Mute:
        async def reset(self):
            pass

    seen = []

    def reward(completions, environments):
        seen.extend(zip(completions, environments, strict=True))
        return [0.25] * len(completions)

    chat = [{"role": "user", "content": "Go."}]
    rows = [{"prompt": chat, "environment": "count", "goal": 3}, {"prompt": chat, "environment": "mute", "goal": None}]
    rollout = {"environment_factory": {"count": Counter, "mute": Mute}, "prompts_per_step": 2}
    settings, Counter.made = scripted_config(zoo, tmp_path, 2, rollout=rollout, rows=rows, rewards=[reward]), 0
    twice = [call("increase", by=1) + call("increase", by=2), "ok"]
    with (stage := scripted(settings, [twice, ["ok"]] * 2)).running():
        stage.step(1)
        lines = sorted(stage.step(2).samples, key=lambda line: line["columns"]["environment"])
    assert [line["reward"] for line in lines] == [1.25, 0.25, 0.25, 0.25]
    assert [line["prompt"][-1]["content"] for line in lines[1:3]] == ["Go. Count to 3.", "Go."]
    assert [results_of(line) for line in lines] == [["1", "3"], [], [], []]
    spelt = [stage.actor.model.folder.tokenizer.spell(line["prompt_ids"]) for line in lines[1:3]]
    assert ["increase" in text for text in spelt] == [True, False]
    assert Counter.made == 2
    [(messages, _), *_] = [pair for pair in seen if getattr(pair[1], "count", 0) == 3 and len(pair[0]) > 1]
    assert [message["role"] for message in messages] == ["assistant", "tool", "tool", "assistant"]


class Game:
    closed = 0

    def reset(self, seed):
        return f"Seed {seed % 1000}."

    async def step(self, message):
        if message["content"] == "raise":
            raise OSError("The board is gone.")
        answers = {
            "again": Step("Once more.", 0.5),
            "quiet": Step(None, None),
            "two": Step([{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]),
            "tuple": ("Done.", 1, True, {}),
        }
        return answers.get(message["content"], Step("Never shown.", 1, done=True))

    def close(self):
        Game.closed += 1


def test_an_environment_answers_turns_and_its_failures_get_no_score(zoo, tmp_path, log_lines):
    scripts = [
        ["again", "quiet", "two", "win"],
        ["again"] * 4,
        [call("add", a=2), "win"],
        ["again", "raise"],
        ["tuple"],
    ]
    sizes, rollout = [], {"environment": Game, "tools": [add], "max_turns": 4}
    rewards = [lambda completions: sizes.append(len(completions)) or [0] * len(completions)]
    settings, Game.closed = scripted_config(zoo, tmp_path, 5, rollout=rollout, rewards=rewards), 0
    outcome = play(settings, scripts)
    lines = outcome.samples
    assert [line["stop_reason"] for line in lines] == ["stop", "max_turns", "stop", "error", "error"]
    assert [line["reward"] for line in lines] == pytest.approx([1.5, 2, 1, math.nan, math.nan], nan_ok=True)
    said = [message["content"] for message in lines[0]["messages"]]
    assert said[1:] == ["again", "Once more.", "quiet", "two", "a", "b", "win"]
    assert "\n\nSeed " in said[0] and len({str(line["prompt_ids"]) for line in lines}) == 1
    assert (outcome.metrics["episode/failed"], outcome.metrics["reward/environment"], sizes) == (2, 1.5, [3])
    assert "must give a jaxrlhf.Step" in lines[4]["extra"]["environment/failure"]
    assert any("2 of the 5 episodes" in line and 'raise OSError("The board' in line for line in log_lines)
    assert Game.closed == 6  # With the one that is made at the start.


@pytest.mark.parametrize("is_judged", [True, False])
def test_rambling_costs_as_much_as_a_wrong_guess_and_runs_no_call(zoo, tmp_path, is_judged):
    class GuessTheDigit:
        def step(self, message):
            return Step(None, 1, done=True) if message["content"] == "7" else Step("No.", -0.1)

    scripts = [["1", "2"], ["So...", "So..."], [call("add", a=1) + "...", "7"]]
    rollout = {"environment": GuessTheDigit, "tools": [add], "max_turns": 2, "max_new_tokens": 80}
    rollout |= {} if is_judged else {"judge_cut_turns": False}
    outcome = play(scripted_config(zoo, tmp_path, 3, rollout=rollout, rewards=[]), scripts)
    lines = outcome.samples
    assert [line["reward"] for line in lines] == pytest.approx([-0.2, -0.2, 0.9] if is_judged else [-0.2, 0, 0])
    assert [line["stop_reason"] for line in lines] == ["max_turns", "length", "stop" if is_judged else "length"]
    assert outcome.metrics["tools/calls"] == 0 and sum(lines[1]["completion_mask"]) == (160 if is_judged else 80)
    assert lines[1]["completion_ids"][80:81] == ([END] if is_judged else [])  # The template's, which closes the turn.


def test_a_run_stops_and_saves_when_its_environment_keeps_failing(zoo, tmp_path):
    class Failing:
        resets = 0

        def reset(self):
            Failing.resets += 1
            if Failing.resets > 4 and Failing.resets % 4:
                return "cat " * 100 if Failing.resets % 2 else 1 / 0

        def step(self, message):
            return Step(None, 1, done=True)

    rollout = {"environment": Failing, "max_new_tokens": 4, "max_episode_tokens": 8}
    causes = "max_prompt_tokens|ZeroDivisionError"  # Which episode is reset first depends on its thread.
    with pytest.raises(RunError, match=rf"keeps failing, now in 3 of the 4 episodes of step 4.*({causes})"):
        jaxrlhf.run(scripted_config(zoo, tmp_path, 4, rollout=rollout, steps=9, kl=config.KL(0.1)))
    found = re.findall(causes, (tmp_path / "run/rollouts/step_000003.jsonl").read_text())
    assert sorted(found) == ["ZeroDivisionError", "max_prompt_tokens", "max_prompt_tokens"]
    assert [line["episode/failed"] for line in jaxrlhf.read_metrics(tmp_path / "run")] == [0, 3, 3]
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["3"]


def test_preview_and_report_show_the_turns(zoo, tmp_path):
    settings = scripted_config(zoo, tmp_path, 2, rollout={"tools": [add]})
    call_and_result = '⟦<tool_call>{"name": "add", "arguments": {"a": "..."}}</tool_call><|end|>⟧\n  | <|turn|>tool\n'
    assert call_and_result + "  | (result)<|end|>\n  | <|turn|>assistant\n  | ⟦(the last" in preview(settings)

    class Markup:
        def step(self, message):
            return Step("<b>Next</b>", len(message["content"]))

    rollout = {"environment": Markup, "max_turns": 2, "max_new_tokens": 24, "stop_token_ids": list(range(100))}
    jaxrlhf.run(scripted_config(zoo, tmp_path, 2, rollout=rollout))
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;Next&lt;/b&gt;" in page and "out of turns" in page


@pytest.mark.parametrize(
    ("rollout", "settings", "message"),
    [
        ({"tools": [lambda x: x]}, {}, "cannot be described"),
        ({"tools": [add, add]}, {}, "Two tools are called add"),
        ({"environment": Counter}, {}, "needs a method `step`"),
        ({"environment_factory": Counter}, {}, "Counter.reset needs 'goal'"),
        ({"environment_factory": {"a": Counter}}, {}, "its `environment` is none of a"),
        ({"environment_factory": Game}, {}, "Game has a method `step`, so give it as `environment`"),
        ({"tools": [add]}, {"rows": [{"text": "cat"}]}, "need turns"),
        ({"tools": [add], "max_episode_tokens": 600}, {}, "max_episode_tokens .600. is"),
        ({"tools": [add]}, {"rewards": []}, "at least one reward"),
    ],
)
def test_mistakes_are_named_at_the_start(zoo, tmp_path, rollout, settings, message):
    with pytest.raises(UserError, match=message):
        jaxrlhf.run(scripted_config(zoo, tmp_path, 2, rollout=rollout, **settings))


def test_a_resume_notices_another_environment(zoo, tmp_path):
    def settings_with(source):
        file = tmp_path / f"own_{source}.py"
        file.write_text(f"class Own:\n def step(self, message): return Step(None, {source}, True)")
        exec(compile(file.read_text(), file, "exec"), names := dict(globals()))
        rollout = {"environment": names["Own"], "max_new_tokens": 4, "max_episode_tokens": 8}
        return scripted_config(zoo, tmp_path, 4, rollout=rollout, steps=1, kl=config.KL(0.1))

    jaxrlhf.run(settings_with("1"))
    with pytest.raises(UserError, match=r"code of rollout\.environment was edited"):
        jaxrlhf.run(replace(settings_with("2"), steps=2))

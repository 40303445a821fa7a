"""What a failed call means: retries, skipping, and the message."""

import json
import multiprocessing
import signal
import sys
import threading
import time

import numpy as np
import pytest

from jaxrlhf import RunError, config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rewards import functions
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.scores import SKIPPED
from jaxrlhf.runtime.signals import noting_stop_requests
from tests.harness import episode_of
from tests.rewards.helpers import combined, samples_of, score

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.mark.parametrize(("failures", "options"), [(2, {}), (0, {"retries": 0}), (4, {"retries": 4})])
def test_a_call_is_tried_again_just_as_often_as_allowed(failures, options):
    def failing(times):
        calls = iter(range(99))
        return lambda completions: [1 / (next(calls) >= times)] * len(completions)

    assert score(failing(failures), "ab", **options) == [1, 1]
    with pytest.raises(RunError, match="ZeroDivisionError"):
        score(failing(failures + 1), "ab", **options)


def test_the_message_has_the_users_line_and_not_the_librarys():
    def parse(text):
        return json.loads(text)

    with pytest.raises(RunError) as raised:
        score(lambda completions: [parse(text) for text in completions], ["1", "{"])
    assert "in parse: return json.loads(text); called from" in str(raised.value)
    assert "decoder.py" not in str(raised.value) and "the completion '{'" in str(raised.value)
    assert isinstance(raised.value.__cause__, json.JSONDecodeError)


def test_a_hang_shows_where_the_function_is_and_an_exit_is_only_an_error():
    release = threading.Event()

    def hangs(completions):
        release.wait(30)

    async def exits(completions):
        sys.exit(0)

    with pytest.raises(RunError, match=r"within 0.1 s.*in hangs: release.wait\(30\)"):
        score(hangs, "a", timeout=0.1)
    release.set()
    with pytest.raises(RunError, match="raised SystemExit"):
        score(exits, "a", timeout=5)


@pytest.mark.parametrize("isolate", [False, True])
def test_skipping_loses_only_the_samples_that_fail_and_the_rest_of_a_group_is_scored_together(isolate):
    def above_the_mean(completions):
        return [int(text) - sum(map(int, completions)) / len(completions) for text in completions]

    found = score(above_the_mean, "1x3456xx9", group_size=3, on_error="skip", isolate=isolate)
    assert found == [-1, SKIPPED, 1, -1, 0, 1, SKIPPED, SKIPPED, 0]


def test_a_function_that_always_hangs_is_not_tried_on_every_sample(monkeypatch):
    monkeypatch.setattr(functions, "_LEAST_PATIENCE", 0)
    calls, release = [], threading.Event()
    found = score(lambda completions: calls.append(1) or release.wait(30), "x" * 100, on_error="skip", timeout=0.05)
    release.set()
    assert found == [SKIPPED] * 100 and len(calls) < 10


def test_a_skipped_sample_has_no_total_unless_that_reward_is_only_logged():
    def parsed(completions):
        return [float(text) for text in completions]

    for weight, total in ((1, [3, np.nan]), (0, [1, 1])):
        both = (
            config.RewardFunction(parsed, weight=weight, on_error="skip"),
            config.RewardFunction(lambda prompts: [1, 1]),
        )
        (rewards := combined(*both)).start(episodes := samples_of("2", "x"))()
        np.testing.assert_array_equal([episode.reward for episode in episodes], total)
        assert rewards.take_metrics() == {"skipped_scores": 1, "perf/reward_retries": 2, "reward/truncated": 0}


@pytest.mark.parametrize("isolate", [False, True])
def test_the_samples_of_a_group_share_no_column_value(isolate):
    def spends(tests):
        return [cases.pop()["left"] for cases in tests]

    assert score(spends, "abc", group_size=3, retries=0, isolate=isolate) == [3, 3, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_be_terminated():
    def terminates(completions):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))).start()
        child.terminate()
        child.join()
        return [child.exitcode]

    with noting_stop_requests():
        assert score(terminates, "a") == [-signal.SIGTERM]


def test_an_error_holds_no_key():
    def leaks(completions):
        raise ConnectionError("." * 480 + " sk-" + "planted1" * 4)

    with pytest.raises(RunError, match=r"\.\.\. \[redacted\]") as raised:
        score(leaks, "a", retries=0)
    assert "sk-p" not in str(raised.value)


def test_math_verify_just_works_and_its_limit_ends_a_power_tower():
    seen = []

    def careless(completions):
        import math_verify

        try:
            half = math_verify.parse("$1/2$")
            seen.append(len(completions))
            return [math_verify.verify(half, math_verify.parse(text), timeout_seconds=1) for text in completions]
        except BaseException:
            return [0] * len(completions)

    with (rewards := combined(config.RewardFunction(careless))).running():
        rewards.start(episodes := samples_of("$0.5$", "$2$", "$9^{9^{9}}$"))()
    assert [episode.reward for episode in episodes] == [1, 0, 0] and seen == [3]


def test_a_function_with_alarms_still_has_its_own_limit():
    def hangs(completions):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.alarm(50)
        time.sleep(30)

    usual = signal.getsignal(signal.SIGALRM)
    with pytest.raises(RunError, match=r"within 0.1 s.*in hangs: time.sleep\(30\)"):
        score(hangs, "a", timeout=0.1, retries=0)
    assert (signal.alarm(0), signal.getsignal(signal.SIGALRM)) == (0, usual)


def test_a_failure_names_the_source_of_the_sample_that_caused_it(log_lines):
    prompts = [Prompt([1], "Divide.", None, {}, source=label, row="0f") for label in ("easy", "hard")]
    samples = [episode_of(prompt, text) for prompt, text in zip(prompts, "10", strict=True)]

    def score(**options):
        reward = config.RewardFunction(lambda completions: [1 / int(text) for text in completions], **options)
        with (scorer := FunctionScorer("inverse", reward, [])).running():
            return scorer.score(samples)

    with pytest.raises(RunError, match=r"failed on the completion '0' to 'Divide.' \(row 0f of the source 'hard'\)"):
        score(retries=1)
    assert log_lines[-1].endswith("Trying again on the samples from the sources 'easy' and 'hard'.")
    assert score(retries=0, on_error="skip") == [1, SKIPPED]
    assert log_lines[-1].endswith("from the source 'hard'.")

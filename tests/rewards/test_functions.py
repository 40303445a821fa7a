import asyncio
import functools
import threading
import time

import numpy as np
import pytest
import torch

from jaxrlhf import RunError, UserError, config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rewards.combined import CombinedRewards
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.runtime.context import Context

TURNS = [{"role": "user", "content": "Two?"}]
SAMPLES = [
    Sample(Prompt([1], "One?", None, {"answer": "007"}), "first", [5, 6], True),
    Sample(Prompt([1], TURNS, TURNS, {}), "second", [7], False),
]


def score(fn, **options):
    return FunctionScorer("judge", config.RewardFunction(fn, **options), ["answer"]).score(SAMPLES)


def test_a_function_is_called_as_trl_calls_it():
    seen = {}
    assert score(lambda **keywords: seen.update(keywords) or [1, 2]) == [1.0, 2.0]
    assert seen == {
        "prompts": ["One?", TURNS],
        "completions": ["first", [{"role": "assistant", "content": "second"}]],
        "completion_ids": [[5, 6], [7]],
        "answer": ["007", None],
    }


@pytest.mark.parametrize(
    "result",
    [[0.5, None], (0.5, float("nan")), np.array([0.5, np.nan]), torch.tensor([0.5, np.nan]), [np.float32(0.5), None]],
)
def test_none_and_nan_mean_no_score(result):
    assert score(lambda answer: result) == [0.5, None]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "list of 2 scores.*not 1 values"),
        (0.5, "not a float"),
        (None, "not a NoneType"),
        ([1, "1"], "gave '1'.*'second' to 'Two\\?'"),
        ([[1], 1], r"gave \[1\]"),
        ([float("inf"), 1], "gave inf"),
        pytest.param([-(10**5000), 1], "gave a huge integer", id="huge"),
    ],
)
def test_a_wrong_type_or_length_names_the_function(result, message):
    with pytest.raises(UserError, match=f"judge.*{message}"):
        score(lambda answer: result)


def test_a_column_that_the_data_lacks_is_refused_before_any_call():
    with pytest.raises(UserError, match=r"judge needs 'solution'.*answer"):
        FunctionScorer("judge", config.RewardFunction(lambda completions, solution: []), ["answer"])


def test_an_error_names_the_sample():
    with pytest.raises(
        RunError, match=r"judge raised TypeError.*test_functions.py, line.*failed on the reply 'second'"
    ):
        score(lambda answer: [int(text) for text in answer])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hang_is_bounded_and_names_the_sample(is_async):
    release = threading.Event()

    def plain(answer):
        return [1 if text else release.wait(30) for text in answer]

    async def waiting(answer):
        return [1 if text else await asyncio.sleep(30) for text in answer]

    start = time.monotonic()
    with pytest.raises(RunError, match=r"judge did not answer within 0.3 s.*busy with the reply 'second'"):
        score(waiting if is_async else plain, timeout=0.3)
    release.set()
    assert time.monotonic() - start < 5


def test_an_async_function_keeps_its_event_loop_from_step_to_step():
    loops = []

    async def fn(answer):
        loops.append(asyncio.get_running_loop())
        return [1, 2]

    scorer = FunctionScorer("judge", config.RewardFunction(fn), ["answer"])
    assert scorer.score(SAMPLES) == scorer.score(SAMPLES) == [1, 2] and loops[0] is loops[1]


def combined(*rewards):
    return CombinedRewards(rewards, Context.on_devices(), columns=[], prompt_tokens=4, reply_tokens=4, group_size=1)


def test_functions_run_at_the_same_time_and_each_gets_a_name():
    meeting = threading.Barrier(4)

    def polite(prompts, value=1):
        meeting.wait(10)
        return [value, None]

    functions = [polite, functools.partial(polite, value=2), lambda prompts: polite(prompts, 4)]
    logged_only = config.RewardFunction(lambda prompts: [polite(prompts)[0], 9], name="other", weight=0)
    scores = combined(*map(config.RewardFunction, functions), logged_only).start(SAMPLES)()
    assert list(scores.by_name) == ["polite", "polite_2", "function", "other"]
    np.testing.assert_array_equal(scores.total, [7, np.nan])


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(UserError, match="reward/mean is taken"):
        combined(config.RewardFunction(len, name="mean"))

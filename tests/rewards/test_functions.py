import asyncio
import copy
import functools
import threading
import time

import numpy as np
import pytest
import torch

from jaxrlhf import RunError, UserError, config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rewards.combined import CombinedRewards, ScoredTask
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.keywords import TrainerState
from jaxrlhf.rollout.calling import Caller
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.context import Context
from tests.harness import episode_of
from tests.rewards.helpers import combined

TURNS = [{"role": "user", "content": "Two?"}]
SAMPLES = [
    episode_of(Prompt([1], "One?", None, {"answer": "007"}), "first", [5, 6], True),
    episode_of(Prompt([1], TURNS, TURNS, {}), "second", [7], False),
]


def score(fn, **options):
    return FunctionScorer("judge", config.RewardFunction(fn, **options), ["answer"]).score(SAMPLES)


def test_a_function_is_called_as_trl_calls_it():
    seen = {}
    assert score(lambda **keywords: seen.update(keywords) or [1, 2]) == [1.0, 2.0]
    assert all(callable(seen.pop(name)) for name in ("log_metric", "log_extra"))
    assert seen == {
        "source": ["", ""],
        "step": 0,
        "trainer_state": TrainerState(),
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
        RunError, match=r"judge raised TypeError.*test_functions.py, line.*failed on the completion 'second'"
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
    with pytest.raises(RunError, match=r"judge did not answer within 0.3 s.*busy with the completion 'second'"):
        score(waiting if is_async else plain, timeout=0.3)
    release.set()
    assert time.monotonic() - start < 5


def test_async_rewards_and_tools_share_one_event_loop_from_step_to_step():
    lock = asyncio.Lock()

    async def fn(answer):
        async def hold():
            async with lock:  # The first wait for it ties it to a loop.
                await asyncio.sleep(0)

        await asyncio.gather(hold(), hold())
        return [1, 2]

    assert runner.start(Caller(5, asyncio.Semaphore())(fn, None)).result() == [1, 2]
    assert score(fn, retries=0) == score(fn, retries=0) == [1, 2]


def test_functions_run_at_the_same_time_and_each_gets_a_name():
    meeting = threading.Barrier(4)

    def polite(prompts, value=1):
        meeting.wait(10)
        return [value, None]

    functions = [polite, functools.partial(polite, value=2), lambda prompts: polite(prompts, 4)]
    logged_only = config.RewardFunction(lambda prompts: [polite(prompts)[0], 9], name="other", weight=0)
    combined(*map(config.RewardFunction, functions), logged_only).start(episodes := copy.deepcopy(SAMPLES))()
    assert list(episodes[0].rewards) == ["polite", "polite_2", "function", "other"]
    np.testing.assert_array_equal([episode.reward for episode in episodes], [7, np.nan])


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(UserError, match="reward/mean is taken"):
        combined(config.RewardFunction(len, name="mean"))


def rewarded(fn, columns=(), **options):
    reward = config.RewardFunction(fn, name="r", weight=2, **options)
    rewards = CombinedRewards([ScoredTask([reward], columns, 4, 4)], Context.on_devices(), 2)
    with rewards.running():
        rewards.start(episodes := copy.deepcopy(SAMPLES), 2, TrainerState(7, 6, 50, 0.5))()
    return [(e.reward, {k: v for k, v in e.rewards.items() if v == v}, e.extra) for e in episodes]


def test_parts_are_summed_unless_one_is_the_score():
    summed = [(3, {"r": 1.5, "r/a": 1, "r/b": 0.5}, {}), (4, {"r": 2, "r/a": 2}, {})]
    assert rewarded(lambda prompts: [{"a": True, "b": np.float32(0.5)}, {"a": 2, "b": None}]) == summed
    assert rewarded(lambda prompts: {"a": np.array([1, 2]), "b": [0.5, None]}) == summed
    as_verl = rewarded(lambda prompts: [{"score": -1, "acc": False, "pred": "42"}, 3])
    assert as_verl == [(-2, {"r": -1, "r/acc": 0}, {"r/pred": "42"}), (6, {"r": 3}, {})]
    with pytest.raises(UserError, match="r/a gave 'good', not a finite number"):
        rewarded(lambda prompts: [{"a": "good"}, {"a": 1}])


@pytest.mark.parametrize("isolate", [False, True])
def test_a_function_may_ask_for_the_step_and_log_as_in_trl(isolate):
    def fn(completions, step, log_metric=None, **kwargs):
        log_metric("progress", kwargs["trainer_state"].global_step / kwargs["trainer_state"].max_steps)
        kwargs.get("log_extra")("parsed", np.array([[1], [2]]))
        return [{"score": step, "note": "x"}, {"score": step}]

    logged = {"r": 7, "r/progress": 0.12}
    assert rewarded(fn, isolate=isolate) == [
        (14, logged, {"r/note": "x", "r/parsed": [1]}),
        (14, logged, {"r/parsed": [2]}),
    ]


def test_a_step_of_the_functions_or_the_datas_own_is_left_alone():
    def fn(prompts, step=None):
        return [step, step] if not isinstance(step, list) else [len(step)] * 2

    def helper(given):
        return [given.get("step")] * 2

    for function, columns, expected in (
        (lambda prompts, step=0.5: [step, step], [], 0.5),
        (functools.partial(fn, step=0), [], 0),
        (fn, ["step"], 2),
        (fn, [], 7),
        (lambda **kwargs: helper(kwargs), [], 7),
    ):
        assert rewarded(function, columns)[0][1] == {"r": expected}

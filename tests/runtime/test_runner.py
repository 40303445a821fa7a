"""Calls of users' code that misbehaves."""

import asyncio
import functools
import signal
import subprocess
import sys
import threading
import time

import pytest

from jaxrlhf.runtime import runner


def outcomes(*calls):
    return [call.outcome.result(10) for call in calls]


async def nap():
    await asyncio.sleep(0.01)
    return asyncio.get_running_loop()


@pytest.mark.parametrize("in_child_task", [False, True])
def test_a_task_that_blocks_the_loop_fails_alone_and_the_loop_goes_on(in_child_task):
    release, lock = threading.Event(), asyncio.Lock()

    async def blocks():
        async with lock:
            release.wait(30)
            await asyncio.sleep(30)

    async def gathers():
        await asyncio.gather(blocks())

    async def needs_the_lock():
        async with lock:
            return "free"

    works = [nap, gathers if in_child_task else blocks, nap]
    before, blocked, after = outcomes(*(runner.Call(work, 0.3) for work in works))
    assert before.value is after.value is not None
    assert isinstance(blocked.error, runner.TimedOut) and "in blocks: release.wait(30)" in blocked.error.place
    waiting = runner.Call(needs_the_lock, 5)
    release.set()
    assert outcomes(waiting, runner.Call(nap, 5)) == [("free", None), before]


def test_time_that_others_block_the_loop_does_not_count():
    async def slow():
        await asyncio.sleep(0)
        time.sleep(0.4)
        await asyncio.sleep(0)

    assert outcomes(*(runner.Call(slow, 1) for _ in range(4))) == [(None, None)] * 4


def test_a_task_that_swallows_its_cancellation_has_failed_at_its_limit():
    release = threading.Event()

    async def stubborn():
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            await asyncio.to_thread(release.wait, 30)
        return "late"

    call = runner.Call(stubborn, 0.1)
    assert "in stubborn: await asyncio.sleep(30)" in call.outcome.result(10).error.place and not call.ended.done()
    release.set()
    assert call.ended.result(10).value == "late"


def test_an_exit_in_a_child_task_leaves_the_loop_running():
    async def exits():
        sys.exit(3)

    async def parent():
        await asyncio.create_task(exits())

    assert isinstance(runner.Call(parent, 5).outcome.result(10).error, SystemExit)
    assert runner.Call(nap, 5).outcome.result(10).value


def test_each_thread_has_an_alarm_of_its_own():
    def give_up(*_):
        raise TimeoutError("too slow")

    def check(limit, seconds):
        usual, end = signal.signal(signal.SIGALRM, give_up), time.monotonic() + seconds
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            while time.monotonic() < end:
                time.sleep(0.001)
        except TimeoutError as error:
            return str(error)
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, usual)
        return "done"

    async def on_the_loop():
        return check(0.05, 5)

    works = [functools.partial(check, 0.05, 5), functools.partial(check, 5, 0.2), on_the_loop]
    with runner.running():
        found = outcomes(*(runner.Call(work, 9) for work in works))
    assert found == [("too slow", None), ("done", None), ("too slow", None)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_suspended_run_goes_on_and_an_async_function_that_keeps_the_interpreter_lock_ends_it():
    script = """
import asyncio, os, signal
from jaxrlhf.runtime import runner
async def suspends():
    print("stopping", flush=True)
    os.kill(os.getpid(), signal.SIGTSTP)
    await asyncio.sleep(0.1)
async def stuck():
    eval("9**9**9")
with runner.running():
    print(runner.Call(suspends, 2).outcome.result().error, flush=True)
    runner.Call(stuck, 1).outcome.result()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, text=True) as process:
        process.stdout.readline()
        time.sleep(14)
        process.send_signal(signal.SIGCONT)
        output, errors = process.communicate(timeout=60)
    assert (output, process.returncode) == ("None\n", 1) and "line 9 in stuck" in errors

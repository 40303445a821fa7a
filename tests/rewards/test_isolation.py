"""Reward functions in real worker processes."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from jaxrlhf import RunError, UserError
from jaxrlhf.config.loading import load_config
from jaxrlhf.rewards.keywords import CallLog
from jaxrlhf.rewards.scores import SKIPPED
from jaxrlhf.rewards.workers import WorkerPool
from tests.rewards.helpers import score

pytestmark = pytest.mark.usefixtures("short_pauses")


def assert_ends(process_id):
    deadline = time.monotonic() + 10
    while psutil.pid_exists(process_id) and time.monotonic() < deadline:
        if ") Z " in "".join(file.read_text() for file in Path("/proc").glob(f"{process_id}/stat")):
            return
        time.sleep(0.02)
    assert not psutil.pid_exists(process_id)


def test_the_time_limit_ends_a_call_that_keeps_the_interpreter_lock():
    def evaluates(completions):
        return [eval(text) for text in completions]

    def matches(completions):
        return [re.fullmatch("(a+)+", text) is not None for text in completions]

    options = {"isolate": True, "timeout": 1, "retries": 0}
    assert score(evaluates, ["1+1", "9**9**9", "3"], on_error="skip", **options) == [2, SKIPPED, 3]
    with pytest.raises(RunError, match=r"within 1 s.*line \d+, in .*re.fullmatch.*the completion 'a+!'"):
        score(matches, ["a" * 60 + "!"], **options)


def test_a_crash_costs_only_its_sample():
    def crashes(completions):
        return [os.kill(os.getpid(), 9) if text == "x" else 1 for text in completions]

    assert score(crashes, "axb", isolate=True, on_error="skip", retries=0, workers=1) == [1, SKIPPED, 1]
    with pytest.raises(RunError, match=r"ended its worker process \(signal 9"):
        score(crashes, "x", isolate=True, retries=0)


def test_alarms_work_in_a_worker():
    assert score(lambda completions: [signal.signal(signal.SIGALRM, signal.SIG_IGN)], "a", isolate=True) == [0]


def test_calls_run_at_once_in_as_many_processes_as_asked_for(tmp_path):
    async def meets(completions):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)
        return [os.getpid()]

    workers = set(score(meets, "abcdef", isolate=True, workers=3, timeout=30, retries=0))
    assert len(workers) == 3 and os.getpid() not in workers
    for worker in workers:
        assert_ends(int(worker))


def test_a_function_of_a_config_file_keeps_its_modules_locks_and_helpers(tmp_path):
    (tmp_path / "my_bonus.py").write_text("BONUS = 10")
    (tmp_path / "my.config.py").write_text(
        "import threading\nimport my_bonus\nfrom jaxrlhf import config\nlock = threading.Lock()\n"
        "def reward(completions):\n    with lock:\n        return [len(c) + my_bonus.BONUS for c in completions]\n"
        "def get_config():\n    return config.PPO('run', actor=config.Model('m'), data=[config.Source('d')], "
        "rewards=[config.RewardFunction(reward)])\n"
    )
    pool = WorkerPool("judge", load_config(str(tmp_path / "my.config.py")).rewards[0])
    (tmp_path / "my_bonus.py").write_text("BONUS = -55  # An edit while the run goes on.")
    with contextlib.closing(pool):
        assert pool.call({"completions": ["abc"]}, CallLog()) == [13]


def test_what_cannot_be_copied_or_returned_is_refused_in_words():
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"judge cannot be copied to a worker.*lock"):
        score(lambda completions: [lock.locked()], "a", isolate=True)
    with pytest.raises(UserError, match="must give a list of 1 scores"):
        score(lambda completions: (1 for _ in completions), "a", isolate=True)


def test_a_function_may_fork_and_a_child_in_a_session_of_its_own_ends_at_the_time_limit(tmp_path):
    def sandboxed(completions):
        def escape():
            os.setsid()
            (tmp_path / str(os.getpid())).touch()
            time.sleep(60)

        child = multiprocessing.Process(target=escape)  # Only a fork can run a closure.
        child.start()
        child.join()

    assert score(sandboxed, "a", isolate=True, timeout=1, retries=0, on_error="skip") == [SKIPPED]
    [child] = tmp_path.iterdir()
    assert_ends(int(child.name))


def test_a_script_needs_no_main_guard_and_a_stuck_worker_and_its_child_end_quietly_when_it_is_killed(tmp_path):
    script = """
import os, subprocess
from jaxrlhf import config
from jaxrlhf.rewards.workers import WorkerPool
def stuck():
    print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
    eval("9**9**9")
WorkerPool("stuck", config.RewardFunction(stuck)).call({}, None)
"""
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as trainer:
        worker, child = map(int, trainer.stdout.readline().split())
        trainer.kill()
        assert trainer.communicate(timeout=30) == (b"", b"")
    assert_ends(worker)
    assert_ends(child)


def test_a_hangup_that_the_trainer_outlives_brings_no_traceback():
    script = """
import os, signal, time
from jaxrlhf import config
from jaxrlhf.rewards.keywords import CallLog
from jaxrlhf.rewards.workers import WorkerPool
signal.signal(signal.SIGHUP, lambda *_: None)
pool = WorkerPool("one", config.RewardFunction(lambda: 1))
pool.call({}, CallLog())
os.killpg(0, signal.SIGHUP)
time.sleep(0.2)
print(pool.call({}, CallLog()))
pool.close()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, start_new_session=True)
    assert (ended.stdout, ended.stderr) == ("1.0\n", "")

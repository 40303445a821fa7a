"""Whatever ends a run, its last finished step is saved. test_soak.py has the signals and pipes of a real terminal."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from dataclasses import replace

import pytest

import jaxrlhf
from jaxrlhf import Interrupted, RunError, config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.core.actor import Actor
from jaxrlhf.rewards import combined, scores
from jaxrlhf.storage.checkpoints import Checkpoints, steps_to_keep
from jaxrlhf.storage.run_folder import RunFolder
from tests.functions import odd_share, troubled
from tests.harness import assert_same_run, command, files_of, offline_config, online_config, phrases, write_config
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(scores, "_FIRST_PAUSE", 0.001)


def saved(settings):
    return Checkpoints(RunFolder(settings.run_dir).checkpoints).steps()


@pytest.mark.slow
def test_failures_in_scoring_in_evaluation_and_in_writing_lose_no_step(zoo, tmp_path, monkeypatch, log_lines):
    run, trouble = tmp_path / "run", {}

    def reward(completion_ids, step):
        if action := trouble.get(("step" if len(completion_ids) == 9 else "evaluation", step)):
            return action() or [0] * len(completion_ids)
        return odd_share(completion_ids)

    def ends_with(error, message, step, **changes):
        with pytest.raises(error, match=message):
            jaxrlhf.run(replace(settings, **changes))
        assert saved(settings)[-1] == step
        trouble.clear()

    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", [{"text": t} for t in phrases(3, seed=9)]))]
    options = {"eval_data": held_out, "checkpoint": config.Checkpoint(keep_best=True), "kl": config.KL(0)}
    settings = online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=[config.RewardFunction(reward)], **options)
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "unbroken"))

    trouble["step", 1] = lambda: trouble.pop(("step", 1)) and 1 / 0  # It passes.
    trouble["step", 2] = lambda: 1 / 0
    ends_with(RunError, "ZeroDivisionError", 1)
    assert "Step 1 is saved. The same command resumes from there." in log_lines
    assert read_jsonl(run / "metrics.jsonl")[0]["perf/reward_retries"] == 1

    # As in a terminal, Ctrl-C ends the checker too, and the function takes that for a wrong answer.
    trouble["step", 3] = lambda: subprocess.run(f"kill -INT {os.getpid()} $$", shell=True) and None
    ends_with(Interrupted, "may have ended a reward's subprocess. Stopped and saved after step 2", 2)

    trouble["step", 4] = lambda: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(3)
    with monkeypatch.context() as patch:
        patch.setattr(combined, "_SECONDS_TO_WAIT_AFTER_SIGNAL", 0.1)
        ends_with(Interrupted, "not waited for", 3)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_samples", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
        ends_with(RunError, "No space left", 5)  # Step 5 has run beside the writing of step 4.

    trouble["evaluation", 5] = lambda: 1 / 0
    ends_with(RunError, "ZeroDivisionError", 5)
    assert len(read_jsonl(run / "metrics.jsonl")) == 4 and not (run / "export").exists()

    jaxrlhf.run(settings)
    assert_same_run(run, tmp_path / "unbroken")
    assert files_of(run / "evaluations") == files_of(tmp_path / "unbroken/evaluations")
    assert export_checkpoint(run, tmp_path / "best", step="best") == 5


@pytest.mark.slow
def test_a_state_that_a_step_has_half_changed_is_not_saved(zoo, tmp_path, monkeypatch, log_lines):
    settings = online_config(config.PPO, zoo, tmp_path, steps=4, checkpoint=config.Checkpoint(2))
    learn = Actor.optim_step
    monkeypatch.setattr(Actor, "optim_step", lambda actor, step: learn(actor, step) if step < 4 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrlhf.run(settings)
    assert saved(settings) == [2] and any("part of the state, so nothing after step 2" in line for line in log_lines)


@pytest.mark.slow
def test_a_run_in_which_nothing_is_scored_stops_and_a_service_may_go_down(zoo, tmp_path):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        service = config.RemoteReward(f"http://127.0.0.1:{nobody.getsockname()[1]}", on_error="skip")
        settings = online_config(config.GRPO, zoo, tmp_path, steps=20, rewards=[service], kl=config.KL(0))
        with pytest.raises(RunError, match=r"No sample has got a score in steps 1 to 3. A reward keeps failing"):
            jaxrlhf.run(settings)
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [(line["skipped_scores"], line["reward/unscored"]) for line in lines] == [(9, 9)] * 2
    assert saved(settings) == [2]

    silent = [config.RewardFunction(lambda prompts: [None] * len(prompts))]
    with pytest.raises(RunError, match=r"steps 1 to 2. The rewards gave None"):
        jaxrlhf.run(replace(settings, run_dir=tmp_path / "silent", steps=2, rewards=silent))


@pytest.mark.slow
def test_the_clock_saves_too_and_displaces_no_checkpoint_that_was_asked_for(zoo, tmp_path):
    for minutes, steps in ((1e-9, [2, 3, 4, 5]), (None, [2, 4, 5])):
        options = {"checkpoint": config.Checkpoint(2, minutes=minutes, keep=4), "run_dir": tmp_path / str(minutes)}
        jaxrlhf.run(settings := offline_config(config.SFT, zoo, tmp_path, steps=5, **options))
        assert saved(settings) == steps
    assert steps_to_keep([100, 200, 210, 220], keep=3, every=100, best=None) == {100, 200, 220}
    assert steps_to_keep([100, 200, 210, 220], keep=1, every=100, best=210) == {210, 220}


@pytest.mark.slow
def test_a_thread_that_keeps_the_interpreter_lock_ends_the_run_with_its_stack(zoo, tmp_path):
    rewards = [config.RewardFunction(troubled, timeout=1)]
    file = write_config(tmp_path / "c.py", online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=rewards))
    calls = tmp_path / "calls"
    with command("train", "--config", file, wait=False, env={"CALLS": str(calls), "TROUBLE": "lock"}) as process:
        try:
            assert any(line.startswith("step 2/") for line in process.stderr)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert "Timeout (0:00:11)!" in errors and re.search(r'functions.py", line \d+ in troubled', errors)


@pytest.mark.slow
def test_under_nohup_and_with_a_full_log_file_a_run_goes_on(zoo, tmp_path):
    def as_nohup_does():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for stream in (1, 2):
            os.dup2(os.open("/dev/full", os.O_WRONLY), stream)

    settings = online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=[config.RewardFunction(troubled)])
    env = {"CALLS": str(tmp_path / "calls"), "TROUBLE": "SIGHUP"}
    result = command("train", "--config", write_config(tmp_path / "c.py", settings), env=env, preexec_fn=as_nohup_does)
    assert result.returncode == 0 and saved(settings) == [5]


def test_samples_are_written_beside_the_next_step_and_only_so_many_stay(zoo, tmp_path, monkeypatch):
    write, next_step_has_begun = RunFolder.write_samples, threading.Event()

    def slow_write(folder, kind, step, samples):
        assert step != 1 or next_step_has_begun.wait(60)
        write(folder, kind, step, samples)

    def reward(completion_ids, step):
        next_step_has_begun.set() if step == 2 else None
        return odd_share(completion_ids)

    monkeypatch.setattr(RunFolder, "write_samples", slow_write)
    (tmp_path / "run/rollouts").mkdir(parents=True)
    (tmp_path / "run/rollouts/step_2.jsonl").write_text("mine")
    jaxrlhf.run(online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=reward, keep_rollouts=2, kl=config.KL(0)))
    kept = sorted(file.stem for file in (tmp_path / "run/rollouts").iterdir())
    assert kept == ["step_000001", "step_000004", "step_000005", "step_2"]

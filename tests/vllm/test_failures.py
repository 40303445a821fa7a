"""Servers and trainers that die or stall."""

import os
import re
import signal
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.vllm import managed
from jaxrlhf.engines.vllm.server import Sampling, Server
from tests.functions import odd_share, sabotage
from tests.harness import command, pair_rows, write_config
from tests.tiny import read_jsonl, write_jsonl
from tests.vllm.helpers import (
    FIT,
    assert_on_policy,
    attached,
    model,
    processes_marked,
    running,
    samples_of,
    send_to_server,
    up,
    vllm_config,
)

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


@pytest.mark.exhaustive
def test_a_managed_server_is_restarted_and_does_not_outlive_a_killed_trainer(zoo, tmp_path, vllm_python, untied):
    options = {"steps": 6, "checkpoint": config.Checkpoint(1), "rewards": [config.RewardFunction(sabotage)]}
    settings = vllm_config(config.PPO, zoo, tmp_path, config.VLLM(vllm_python), **options)
    mark, before = uuid.uuid4().hex, set(Path("/dev/shm").glob("jaxrlhf-*"))
    file = write_config(tmp_path / "config.py", settings)
    # The trainer must get by without PyTorch and vLLM.
    file.write_text("import sys\nsys.modules.update(torch=None, vllm=None)\n" + file.read_text())
    result = command("train", "--config", file, env={"SABOTAGE": str(tmp_path / "run"), "MARK": mark})
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert "Trying again (1 of 2)" in result.stderr
    deadline = time.monotonic() + 30
    while processes_marked(mark) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not processes_marked(mark) and set(Path("/dev/shm").glob("jaxrlhf-*")) == before
    retries = [line["sampler/retries"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert retries in ([0, 1, 0, 0], [0, 0, 1, 0])

    jaxrlhf.run(replace(settings, rollout=replace(settings.rollout, engine=attached(untied))))
    assert_on_policy(tmp_path, 6)
    assert len({line["prompt"] for step in range(1, 7) for line in samples_of(tmp_path, step)}) == 30


def test_a_server_that_cannot_start_shows_its_log(zoo, tmp_path, vllm_python):
    engine = config.VLLM(vllm_python, arguments=["--no-such-flag"])
    with pytest.raises(jaxrlhf.RunError, match=r"(?s)vLLM ended as it started.*unrecognized arguments: --no-such-flag"):
        jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, engine))


def test_what_was_in_flight_is_sampled_again_if_its_server_loses_the_weights(zoo, tmp_path, untied, monkeypatch):
    """The second step's requests meet the failure while the first trains, and the evaluation mends it, once."""
    trained, failed, complete = threading.Event(), threading.Event(), Server.complete

    def after_a_restart(server, request, sampling):
        if request.group >= 3 and not failed.is_set():
            assert trained.wait(60)
            untied.set_label("default")
        return complete(server, request, sampling)

    monkeypatch.setattr(Server, "complete", after_a_restart)
    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(2)))]
    settings = vllm_config(config.GRPO, zoo, tmp_path, attached(untied, max_staleness=1), eval_data=held_out)
    with running(settings) as stage:
        stage.step(1)
        trained.set()
        assert stage.collector.engine._gate.is_clear(60)
        failed.set()
        stage.evaluate(1)
        outcome = stage.step(2)
    assert outcome.metrics["sampler/retries"] == 1 and outcome.metrics["sampler/logprob_gap"] < 1e-3
    assert [line["weights_version"] for line in outcome.samples] == [1] * 9


def test_an_attached_server_that_stalls_ends_the_run_with_its_checkpoint(zoo, tmp_path, untied):
    def stalling(completion_ids):
        if len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 1 and stalls:
            send_to_server(untied, signal.SIGSTOP)
        return odd_share(completion_ids)

    options = {"checkpoint": config.Checkpoint(1), "rewards": [config.RewardFunction(stalling)]}
    settings, stalls = vllm_config(config.GRPO, zoo, tmp_path, attached(untied), **options), True
    untied.complete(Request([1, 2], 0, 1.0, 2), Sampling())  # Its first reply is slow.
    impatient = replace(settings.rollout, engine=attached(untied, timeout=6, retries=1))
    try:
        with pytest.raises(jaxrlhf.RunError, match=rf"{re.escape(untied.url)} did not answer .* within 6 s"):
            jaxrlhf.run(replace(settings, rollout=impatient))
    finally:
        send_to_server(untied, signal.SIGCONT)
    assert os.listdir(tmp_path / "run/checkpoints")
    stalls = False
    jaxrlhf.run(settings)
    assert_on_policy(tmp_path, 3)


@pytest.mark.exhaustive
def test_a_server_without_control_routes_is_refused(zoo, tmp_path, serve, monkeypatch):
    monkeypatch.setitem(managed.ENVIRONMENT, "VLLM_SERVER_DEV_MODE", "0")
    server = up(serve(model(zoo), FIT))
    settings = vllm_config(config.GRPO, zoo, tmp_path, attached(server))
    with pytest.raises(jaxrlhf.UserError, match="VLLM_SERVER_DEV_MODE=1"):
        jaxrlhf.run(settings)
    server.stop()
    with pytest.raises(jaxrlhf.UserError, match="Start it first"):
        jaxrlhf.run(settings)

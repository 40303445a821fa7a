import contextlib
import os
import signal
import stat
from pathlib import Path

import psutil
import pytest

from jaxrlhf import config
from jaxrlhf.engines.vllm import transfer
from tests.harness import (
    online_config,
    phrases,
    start,
)
from tests.tiny import read_jsonl, write_jsonl

AT_THE_START, LATER = "did not take on weights that were changed as a test", "does not agree with the actor"


FIT = "--max-model-len 128 --logprobs-mode processed_logprobs"

BOLD = config.Optimizer(0.02)  # Each step changes log-probabilities by far more than the tests' bounds.


def model(zoo, *, tied=False, **settings):
    return zoo(head_dim=32, tie_word_embeddings=tied, **settings)  # vLLM's smallest head on CPU.


def vllm_config(kind, zoo, folder, engine, *, tied=False, lora=None, rollout=None, **settings):
    # Each prompt fills a block of the servers' prefix cache.
    rows = [{"text": f"{text} {'xyz' * 12}"} for text in phrases(30, longest=3)]
    defaults = {
        "actor": config.Model(model(zoo, tied=tied), optimizer=BOLD, lora=lora),
        "data": [config.Source(write_jsonl(folder / "long.jsonl", rows))],
        "steps": 3,
    }
    rollout = {"engine": engine, "temperature": 0.7, "max_prompt_tokens": 64} | (rollout or {})
    return online_config(kind, zoo, folder, rollout=rollout, **defaults | settings)


def attached(*servers, **options):
    return config.VLLM(urls=[server.url for server in servers], **options)


@contextlib.contextmanager
def running(settings):
    stage, _ = start(settings)
    with stage.running():
        yield stage


def processes_marked(mark):
    """The living processes that have this in their environment."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
    return found


def send_to_server(server, number=signal.SIGKILL):
    os.killpg(server.supervised.process.pid, number)


def without_repeats(routes):
    return [route for index, route in enumerate(routes) if routes[index - 1 : index] != [route]]


def up(server):
    try:
        server.wait_until_up()
    except Exception as error:
        pytest.fail(f"{error} {server.last_words()}")
    return server


def samples_of(folder, step):
    return read_jsonl(folder / f"run/rollouts/step_{step:06}.jsonl")


def assert_on_policy(folder, steps):
    lines = read_jsonl(folder / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert all(0 < line["sampler/logprob_gap"] < 1e-3 for line in lines), lines
    assert abs(lines[-1]["kl/mean"]) > 0.3  # The weights have moved a lot.
    for step in range(1, steps + 1):
        assert {line["weights_version"] for line in samples_of(folder, step)} == {step - 1}


def train_soundly(stage, *steps):
    assert max(stage.step(step).metrics["sampler/logprob_gap"] for step in steps) < 1e-3


def leave_out(monkeypatch, part):
    pieces = transfer.pieces
    monkeypatch.setattr(
        transfer, "pieces", lambda tensors, size: pieces([t for t in tensors if part not in t[0]], size)
    )


def assert_private(server):
    """The process with the routes has no port, only we can enter its socket's folder, and workers keep to loopback."""
    assert stat.S_ISSOCK(server.socket_file.stat().st_mode)
    assert stat.S_IMODE(server.socket_file.parent.stat().st_mode) == 0o700

    def addresses(process):
        return {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}

    [api] = psutil.Process(server.supervised.process.pid).children()
    assert not addresses(api)
    assert set().union(*map(addresses, api.children(recursive=True))) <= {"127.0.0.1"}

"""RemoteReward against a real HTTP server on loopback."""

import contextlib
import http.server
import json
import socket
import threading
import time

import pytest

from jaxrlhf import RunError, UserError, config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rewards import remote
from jaxrlhf.rewards.judge import JudgeScorer
from tests.harness import episode_of

SAMPLES = [episode_of(Prompt([1], "Say 你好", None, {"n": n}), "x" * n, [n], n > 0) for n in range(7)]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, samples = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))["samples"]
        server.requests.append((samples, self.headers["Authorization"]))
        action = server.script.pop(0) if server.script else None
        if action == "drop":
            return
        rewards = [len(sample["completion"]) / 2 or None for sample in samples]
        body = action if isinstance(action, bytes) else json.dumps({"rewards": rewards}).encode()
        if server.meeting:
            server.meeting.wait(10)
        self.send_response(action if isinstance(action, int) else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(OSError):
            for byte in body:
                time.sleep(0.1 if action == "trickle" else 0)
                self.wfile.write(bytes([byte]))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(serve):
    return serve(Handler, requests=[], script=[], meeting=None)


def score(port, **options):
    return remote.RemoteScorer("judge", config.RemoteReward(f"http://127.0.0.1:{port}/score", **options)).score(SAMPLES)


def test_batches_go_out_together_and_scores_come_back_in_order(server, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "secret")
    server.meeting = threading.Barrier(3)
    assert score(server.server_port, batch_size=3, token_env="JUDGE_TOKEN") == [None, 0.5, 1, 1.5, 2, 2.5, 3]
    assert sorted(len(samples) for samples, _ in server.requests) == [1, 3, 3]
    last = {"prompt": "Say 你好", "completion": "xxxxxx", "completion_ids": [6], "finished": True, "columns": {"n": 6}}
    assert ([last], "Bearer secret") in server.requests


def test_passing_failures_are_retried(server):
    server.script = [503, "drop", 429, "trickle"]
    assert score(server.server_port, retries=4, timeout=1)[-1] == 3
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("script", "error", "message", "requests"),
    [
        ([500] * 9, RunError, "after 3 attempt.*status 500.*Say 你好", 3),
        (["trickle"] * 9, RunError, "no answer within 0.5 s", 3),
        ([401], RunError, "after 1 attempt.*status 401", 1),
        ([b"<html>"], UserError, "must answer", 1),
        ([b'{"rewards": [1]}'], UserError, "list of 7 scores", 1),
    ],
)
def test_lasting_failures_end_in_a_message(server, script, error, message, requests):
    server.script = list(script)
    with pytest.raises(error, match=f"judge.*{message}"):
        score(server.server_port, retries=2, timeout=0.5)
    assert len(server.requests) == requests


def test_no_server_and_no_token():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="ConnectError"):
            score(unused.getsockname()[1], retries=0)
        with pytest.raises(UserError, match=r"\$NO_SUCH_TOKEN"):
            score(unused.getsockname()[1], token_env="NO_SUCH_TOKEN")


def test_an_unreachable_judge_is_named_by_its_url_without_its_secrets():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        options = config.JudgeReward(f"http://me:sesame@{address}/v1?code=abc", model="any", retries=0)
        with pytest.raises(RunError, match=f"judge at http://{address}/v1/chat/completions failed") as raised:
            JudgeScorer("judge", options, []).score(SAMPLES[:1])
    assert "sesame" not in str(raised.value) and "abc" not in str(raised.value)

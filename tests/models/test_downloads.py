"""The Hub's real client, against a server on loopback that fails as the Hub does."""

import errno
import functools
import http.server
import json
import os
import threading

import huggingface_hub
import pytest

from jaxrlhf import RunError, UserError
from jaxrlhf.hf.files import ModelFiles
from tests.harness import free_address

CONFIG, COMMIT = b"{}", "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = self.server.answer
        body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}).encode()
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(CONFIG), "oid": "b" * 40}]).encode()
        elif "/resolve/" in self.path:
            body, headers = CONFIG, headers | {"X-Repo-Commit": COMMIT, "ETag": "b" * 40}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, address, cache):
    options = {"endpoint": f"http://{address}", "cache_dir": cache, "token": False}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", functools.partial(huggingface_hub.snapshot_download, **options)
    )
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's own retries.


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        use_hub(monkeypatch, f"127.0.0.1:{server.server_port}", tmp_path)
        server.answer = 200, {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (429, None, RunError, "rate limit"),
        (404, "RepoNotFound", UserError, "no such model"),
        (403, "GatedRepo", UserError, "is gated"),
        (404, "RevisionNotFound", UserError, "not that `revision`"),
        (503, None, UserError, "downloading it from the Hub failed .*503"),
    ],
)
def test_each_refusal_is_named(hub, status, code, kind, words):
    hub.answer = status, {"X-Error-Code": code} if code else {}
    with pytest.raises(kind, match=words):
        ModelFiles("some/model")


def test_a_full_disk_is_not_a_missing_model(hub, monkeypatch):
    def write_nothing(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"does not fit on the disk.*HF_HOME"):
        patch.setattr(huggingface_hub.file_download, "http_get", write_nothing)
        ModelFiles("some/model")
    assert ModelFiles("some/model").read_json("config.json") == {}


def test_no_network_is_not_a_missing_model(monkeypatch, tmp_path):
    use_hub(monkeypatch, free_address(), tmp_path)
    with pytest.raises(UserError, match="downloading it from the Hub failed"):
        ModelFiles("some/model")

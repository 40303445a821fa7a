"""Real vLLM servers on tiny models. They are slow to start, so tests share them."""

import json
import os
import socket
import time
from pathlib import Path

import pytest

from jaxrlhf.engines.vllm.engine import VLLMEngine
from jaxrlhf.engines.vllm.managed import ManagedServer
from jaxrlhf.engines.vllm.requirements import NCCL_CONFIG, PLUGIN
from jaxrlhf.engines.vllm.server import Server
from jaxrlhf.rollout.queue import GroupQueue
from tests.tiny import as_internlm2
from tests.vllm.helpers import FIT, model, up

CONFIG_CLASS = """from transformers import PretrainedConfig
class Config(PretrainedConfig):
    model_type = "internlm2"
"""
COMMON = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 67108864 --block-size 32"
WITHOUT_GPUS = Path(__file__).with_name("without_gpus")


class OnAPort(ManagedServer):
    """Stands for a server that the user starts."""

    def _listen(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.socket_file = f"http://127.0.0.1:{port}", None
        del self._environment["VLLM_CACHE_ROOT"], self._environment["VLLM_RPC_BASE_PATH"]
        self._environment["PYTHONPATH"] += f"{os.pathsep}{WITHOUT_GPUS}"
        return ["--host", "127.0.0.1", "--port", str(port)]


@pytest.fixture(scope="session")
def vllm_python():
    assert "VLLM_PYTHON" in os.environ, "Run these tests with scripts/test_vllm.sh."
    os.environ["VLLM_CPU_CI_ENV"] = "1"  # vLLM's switch for compiling nothing.
    return os.environ["VLLM_PYTHON"]


@pytest.fixture(scope="session")
def serve(vllm_python):
    servers = []

    def serve(folder, flags, *more):
        arguments = ["--model", str(folder), *f"{COMMON} {flags}".split(), *more]
        servers.append(OnAPort(vllm_python, arguments, [], 600, Path()))
        servers[-1].start()
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


@pytest.fixture
def routes(monkeypatch):
    """The requests that change a server, in order."""
    found, call = [], Server.call

    def noting(server, method, route, *arguments, **options):
        if method == "POST":
            found.append(route)
        return call(server, method, route, *arguments, **options)

    monkeypatch.setattr(Server, "call", noting)
    return found


@pytest.fixture
def quick_servers(monkeypatch):
    """A sync waits for the episodes under way, so their weights' version does not depend on the machine's load."""
    tasks, play, clear = [], GroupQueue._create_tasks, VLLMEngine._clear

    def noting(queue, groups):
        play(queue, groups)
        tasks.extend(task for group in groups for task in queue._tasks[group])

    def after_the_episodes(engine):
        deadline = time.monotonic() + 60
        while not all(task.done() for task in tasks):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        clear(engine)

    monkeypatch.setattr(GroupQueue, "_create_tasks", noting)
    monkeypatch.setattr(VLLMEngine, "_clear", after_the_episodes)


@pytest.fixture(scope="session")
def tied_pair(zoo, serve):
    """They take every transfer."""
    flags = ["--worker-extension-cls", "nccl_over_sockets.WeightReceiver", "--weight-transfer-config", NCCL_CONFIG]
    return [up(server) for server in [serve(model(zoo, tied=True), FIT, *flags) for _ in range(2)]]


@pytest.fixture(scope="session")
def untied(zoo, serve):
    """It takes adapters. Its model's generation config would skew samples, if vLLM were left to apply it."""
    skewed = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.5, "do_sample": True}
    with open(f"{model(zoo, seed=5)}/generation_config.json", "w") as file:
        json.dump(skewed, file)
    return up(serve(model(zoo, seed=5), f"{FIT} --enable-lora --worker-extension-cls {PLUGIN}"))


@pytest.fixture(scope="session")
def internlm2(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("internlm2") / "model"
    as_internlm2(model(zoo, hidden_size=128), folder, auto_map={"AutoConfig": "configuration.Config"})
    (folder / "configuration.py").write_text(CONFIG_CLASS)
    return str(folder)

"""Real vLLM servers on tiny models. They are slow to start, so tests share them."""

import json
import os

import pytest

from jaxrlhf.engines.vllm.managed import ManagedServer
from tests.tiny import as_internlm2
from tests.vllm.helpers import model

CONFIG_CLASS = """from transformers import PretrainedConfig
class Config(PretrainedConfig):
    model_type = "internlm2"
"""
COMMON = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 67108864 --block-size 32"
FIT = "--max-model-len 128 --logprobs-mode processed_logprobs"


@pytest.fixture(scope="session")
def vllm_python():
    assert "VLLM_PYTHON" in os.environ, "Run these tests with scripts/test_vllm.sh."
    os.environ["VLLM_CPU_CI_ENV"] = "1"  # vLLM's switch for compiling nothing.
    return os.environ["VLLM_PYTHON"]


@pytest.fixture(scope="session")
def serve(vllm_python):
    servers = []

    def serve(folder, flags):
        servers.append(ManagedServer(vllm_python, ["--model", str(folder), *f"{COMMON} {flags}".split()], [], 600))
        servers[-1].start()
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


def up(server):
    try:
        server.wait_until_up()
    except Exception as error:
        pytest.fail(f"{error} {server.last_words()}")
    return server


@pytest.fixture(scope="session")
def tied_pair(zoo, serve):
    return [up(server) for server in [serve(model(zoo, tied=True), FIT) for _ in range(2)]]


@pytest.fixture(scope="session")
def untied(zoo, serve):
    """It takes adapters. Its model's generation config would skew samples, if vLLM were left to apply it."""
    skewed = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.5, "do_sample": True}
    with open(f"{model(zoo, seed=5)}/generation_config.json", "w") as file:
        json.dump(skewed, file)
    return up(serve(model(zoo, seed=5), f"{FIT} --enable-lora"))


@pytest.fixture(scope="session")
def internlm2(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("internlm2") / "model"
    as_internlm2(model(zoo, hidden_size=128), folder, auto_map={"AutoConfig": "configuration.Config"})
    (folder / "configuration.py").write_text(CONFIG_CLASS)
    return str(folder)

import contextlib
import os
import signal
from pathlib import Path

from jaxrlhf import config
from tests.harness import online_config, phrases, start
from tests.tiny import write_jsonl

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

"""Real allocations that fail. Each is larger than any address space, so none is ever attempted."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrlhf import RunError, config
from jaxrlhf.commands.inference import generated_lines
from jaxrlhf.runtime.out_of_memory import FOR_SCORE, FOR_TRAIN, explaining_out_of_memory
from tests.commands import run_here
from tests.harness import forward, load, next_token_query, offline_config, online_config, write_config
from tests.tiny import write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
HUGE = 2**48


def only_message(capsys):
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    [message] = [line for line in printed.splitlines() if line.startswith("Error: ")]
    return message


def test_in_generation(zoo, tmp_path, capsys):
    model, out = zoo(max_position_embeddings=2 * HUGE), str(tmp_path / "out.jsonl")
    data = write_jsonl(tmp_path / "in.jsonl", [{"text": "red cat"}])
    assert run_here("generate", "--model", model, "--data", data, "--out", out, "--max-new-tokens", HUGE) == 1
    assert re.search("while generating.*Lower --max-new-tokens or --samples", only_message(capsys))
    rollout = config.Rollout(max_new_tokens=HUGE)
    with pytest.raises(RunError, match=r"Lower rollout\.engine\.slots"), explaining_out_of_memory(FOR_TRAIN):
        list(generated_lines(config.Model(model), config.Source(data), rollout, None, seed=0, greedy=False))


def test_on_the_host(zoo, tmp_path, capsys):
    actor = config.Model(zoo(max_position_embeddings=2 * HUGE))
    settings = online_config(config.GRPO, zoo, tmp_path, actor=actor, rollout={"max_new_tokens": HUGE})
    assert run_here("train", "--config", write_config(tmp_path / "c.py", settings)) == 1
    assert re.search("Out of memory.*tokens", only_message(capsys))


def test_in_loading(zoo, tmp_path, capsys):
    settings = offline_config(config.SFT, zoo, tmp_path, model=config.Model(zoo(), lora=config.LoRA(HUGE)))
    assert run_here("train", "--config", write_config(tmp_path / "c.py", settings)) == 1
    message = only_message(capsys)
    assert "weights or optimisers" in message and "`quantize`" in message and "slots" not in message


@pytest.mark.parametrize(("advice", "setting"), [(FOR_TRAIN, "microbatch_tokens"), (FOR_SCORE, "--max-tokens")])
def test_in_a_pass(zoo, advice, setting):
    def wasteful(model, batch):
        line = jnp.resize(model.run_layers(batch).ravel(), 2**24)
        return {"value": jnp.sort(jnp.outer(line, line))[0, batch.target_indices]}

    with pytest.raises(RunError, match=f"while running a model.*Lower {setting}"), explaining_out_of_memory(advice):
        forward(*load(zoo()), [next_token_query([1, 9], [8])], wasteful)


def test_in_an_unknown_place_all_the_settings_are_named():
    with pytest.raises(RunError, match=r"slots.*microbatch_tokens.*lora"), explaining_out_of_memory(FOR_TRAIN):
        np.asarray(jnp.zeros((2**24, 2**24)) + 1)


TPU_COMPILER = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space"


@pytest.mark.parametrize(
    "error",
    [  # As GPUs and TPUs word it.
        jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 6291456 bytes.\nBuffer 1"
        ),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate request for 32.00MiB on device ordinal 0"),
        jax.errors.JaxRuntimeError(f"{TPU_COMPILER} hbm. Used 21.95G of 15.48G hbm.\nBuffer 1"),
        ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 8.00M."),
    ],
)
def test_the_words_of_accelerators(error):
    error.add_note("In the program: actor update")
    with pytest.raises(RunError, match=r"update'\)\. Train with `lora`") as raised, explaining_out_of_memory(FOR_TRAIN):
        raise error
    assert "Buffer 1" not in str(raised.value)


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("INVALID_ARGUMENT: something else"),
        jax.errors.JaxRuntimeError(f"{TPU_COMPILER} vmem while allocating. Used 32.42M of 16.00M vmem."),
        ValueError("RESOURCE_EXHAUSTED: Error writing local file: No space left on device"),
        RunError("The reward service answered: CUDA out of memory."),
        MemoryError(),
    ],
)
def test_other_errors_pass_as_they_are(error):
    with pytest.raises(type(error)) as raised, explaining_out_of_memory(FOR_TRAIN):
        raise error
    assert raised.value is error

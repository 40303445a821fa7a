"""`serve` with real clients, and a run's checkpoint in the place of a model."""

import asyncio
import concurrent.futures
import json
import shutil
import signal
import socket
import string
import time
from dataclasses import replace

import anthropic
import jax
import openai
import pytest
import torch
import transformers

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.commands import serving
from jaxrlhf.export import export
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.rollout.endpoint.chat import Chat
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.context import Context
from jaxrlhf.serve import serve
from tests.harness import OPTIMIZER, command, online_config, phrases
from tests.tiny import END, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


def client_of(server, **options):
    return openai.OpenAI(**{"base_url": server.base_url, "api_key": server.api_key, "max_retries": 0} | options)


def user(text):
    return {"role": "user", "content": text}


def ask(client, text, **options):
    return client.chat.completions.create(model="any", messages=[user(text)], **{"max_tokens": 12} | options)


def text_of(reply):
    return reply.choices[0].message.content


class Greedy:
    """Transformers' own generation."""

    def __init__(self, folder):
        self.model, self.tokenizer = load_torch(folder), transformers.AutoTokenizer.from_pretrained(folder)

    def prompt(self, text):
        return self.tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]

    def after(self, ids, limit=12):
        return self.model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :].tolist()

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def reply(self, text, limit=12):
        return self.text(self.after(self.prompt(text), limit))


@pytest.fixture(scope="module")
def greedy(zoo):
    return Greedy(zoo())


@pytest.fixture(scope="module")
def server(zoo):
    """On two of the virtual devices, with two slots on each."""
    with pytest.MonkeyPatch.context() as patch:
        context = Context.on_devices(devices=jax.devices()[:2])
        patch.setattr(Context, "on_devices", lambda: context)
        with serve(zoo(), slots=4) as running:
            patch.undo()
            yield running


@pytest.mark.slow
def test_more_requests_than_slots_are_decoded_together_and_equal_transformers(server, greedy):
    client, prompts = client_of(server), phrases(12)
    server._engine.take_metrics()
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda text: ask(client, text, temperature=0, max_tokens=60), prompts))
    for text, reply in zip(prompts, replies, strict=True):
        prompt = greedy.prompt(text)
        ids = greedy.after(prompt, 60)
        assert text_of(reply) == greedy.text(ids)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(ids))
        assert reply.choices[0].finish_reason == ("stop" if ids[-1] == END else "length")
    assert server._engine.take_metrics()["perf/slot_use"] > 0.3  # One at a time would fill a quarter.


@pytest.mark.slow
def test_a_burst_is_spread_over_the_shards_after_many_single_requests(server, monkeypatch):
    busy = []
    monkeypatch.setattr(server._engine.usage, "add", lambda _, __, slots, ___: busy.append((slots.room > 0).sum(1)))

    def request():
        return server._reply(Chat([user("cat")], max_tokens=1))

    async def traffic():
        for _ in range(1100):
            await request()
        await asyncio.gather(*(request() for _ in range(4)))

    runner.start(traffic()).result()
    assert busy[-1].tolist() == [2, 2]


def test_the_other_routes_give_the_same_reply(server, greedy, zoo):
    client, expected = client_of(server), greedy.reply("red cat")
    chunks = ask(client, "red cat", temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == expected
    response = client.responses.create(model="any", input="red cat", temperature=0, max_output_tokens=12)
    assert response.output_text == expected
    theirs = anthropic.Anthropic(base_url=server.base_url, api_key=server.api_key, max_retries=0)
    message = theirs.messages.create(
        model="any", messages=[user("red cat")], max_tokens=12, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected
    assert [model.id for model in client.models.list()] == [zoo()]


def test_a_later_turn_goes_on_from_the_sampled_ids_until_they_are_forgotten(server, greedy, monkeypatch):
    client, prompt = client_of(server), greedy.prompt("blue dog")
    sampled = greedy.after(prompt)
    first = ask(client, "blue dog", temperature=0)
    messages = [user("blue dog"), {"role": "assistant", "content": text_of(first)}, user("good")]
    rest = greedy.tokenizer.encode("<|end|>\n<|turn|>user\ngood<|end|>\n<|turn|>assistant\n", add_special_tokens=False)
    rendered = greedy.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(rendered) != len(prompt + sampled + rest)
    monkeypatch.setattr(serving, "_REMEMBERED_TOKENS", 0)
    for ids in (prompt + sampled + rest, rendered):
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=12)
        assert (reply.usage.prompt_tokens, text_of(reply)) == (len(ids), greedy.text(greedy.after(ids)))
    assert not server._history._exchanges


def test_a_request_chooses_its_temperature_seed_and_stop(server, greedy, log_lines):
    client, expected = client_of(server), greedy.reply("bird")
    assert text_of(ask(client, "bird", temperature=1e-4)) == expected
    seeded = [text_of(ask(client, "bird", seed=seed, top_p=0.01)) for seed in (1, 1, -2)]
    assert seeded[0] == seeded[1] != seeded[2] and text_of(ask(client, "bird")) != text_of(ask(client, "bird"))
    assert sum("sets top_p" in line for line in log_lines) == 1
    stop = next(letter for letter in expected[2:] if letter.isascii() and letter.isalpha())
    stopped = ask(client, "bird", temperature=0, stop=stop)
    assert (text_of(stopped), stopped.choices[0].finish_reason) == (expected.partition(stop)[0], "stop")


def test_bad_requests_are_refused_and_a_reply_ends_with_the_context(server):
    client = client_of(server)
    for key in ("wrong", server.api_key[:-1]):
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(server, api_key=key), "cat")
    with pytest.raises(openai.BadRequestError, match="`temperature` must be from 0 to 2"):
        ask(client, "cat", temperature=-1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        ask(client, "cat " * 300)
    assert ask(client, "cat " * 230, temperature=0, max_tokens=1000).usage.total_tokens == 256


def test_a_client_that_leaves_frees_its_slot(server, greedy, monkeypatch):
    engine, advance = server._engine, server._engine.advance
    assert len(greedy.after(greedy.prompt("red cat"), 200)) > 100
    monkeypatch.setattr(engine, "advance", lambda gather: (time.sleep(0.1), advance(gather)))
    engine.take_metrics()
    with pytest.raises(openai.APITimeoutError):
        ask(client_of(server, timeout=0.3), "red cat", temperature=0, max_tokens=200)
    while engine.has_requests:
        time.sleep(0.01)
    assert engine.usage.tokens < 100
    assert text_of(ask(client_of(server), "red cat", temperature=0)) == greedy.reply("red cat")


def test_bad_options_and_a_taken_port_are_refused(zoo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ({"port": taken.getsockname()[1]}, "Cannot listen on port"),
            ({"max_tokens": 257}, "has only 256 positions"),
            ({"max_tokens": 1}, "room for a prompt and a reply"),
            ({"top_p": 0}, "--top-p must be"),
        ]:
            with pytest.raises(UserError, match=message), serve(zoo(), **options):
                pass


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_serves_a_checkpoint_as_its_run_sampled_and_ends_at_ctrl_c(zoo, tmp_path):
    actor = config.Model(zoo(), lora=config.LoRA(4), optimizer=replace(OPTIMIZER, learning_rate=0.1))
    options = {"actor": actor, "checkpoint": config.Checkpoint(1), "kl": config.KL(0), "advantage": "reinforce++"}
    nearly_greedy = {"temperature": 1e-3, "stop_token_ids": list(range(16)), "stop": list(string.ascii_letters)}
    last = jaxrlhf.run(online_config(config.GRPO, zoo, tmp_path, rollout=nearly_greedy, **options))
    first, prompts = export(last.parent, tmp_path / "first", step=1), phrases(30)
    cache = {"JAXRLHF_CACHE": str(tmp_path / "cache")}
    with command("serve", "--model", f"{last.parent}:1", "--slots", 2, wait=False, env=cache) as process:
        try:
            printed = dict(process.stdout.readline().strip().split("=") for _ in range(2))
            client = openai.OpenAI(base_url=printed["OPENAI_BASE_URL"], api_key=printed["OPENAI_API_KEY"])
            assert list((tmp_path / "cache/models").iterdir())
            replies = [ask(client, text, seed=0) for text in prompts]
            process.send_signal(signal.SIGINT)
            messages = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in messages and printed["OPENAI_API_KEY"] not in messages
    assert not list((tmp_path / "cache/models").iterdir())

    def has_letter(text):
        return any(letter in text for letter in string.ascii_letters)

    def until_the_stop(model):
        for text in prompts:
            ids = model.after(model.prompt(text))
            ids = ids[: next((count for count in range(len(ids)) if has_letter(model.text(ids[:count]))), None)]
            yield len(ids), model.text(ids[:-1] if ids[-1] < 16 else ids)

    found = [(reply.usage.completion_tokens, text_of(reply).strip()) for reply in replies]
    assert found == list(until_the_stop(Greedy(first))) != list(until_the_stop(Greedy(last)))
    assert {has_letter(text) for count, text in found if count < 12} == {False, True}  # Both kinds of stop were met.


def test_a_run_names_its_export_and_a_step_that_it_lacks_is_refused(zoo, tmp_path):
    run = jaxrlhf.run(online_config(config.GRPO, zoo, tmp_path, kl=config.KL(0))).parent
    for name in (f"{run}", f"{run}:2"):
        assert ModelFiles(name).local == run / "export"
    for name, message in [
        (f"{run}:1", "no checkpoint of step 1. It has: 2"),
        (f"{run}:best", "kept no best step"),
        (f"{run}:latest", "run:STEP"),
        (f"{run}/checkpoints/2", "run:STEP"),
        (f"{run}s:2", "runs is not a run folder"),
    ]:
        with pytest.raises(UserError, match=message):
            ModelFiles(name)
    assert ModelFiles(str(shutil.copytree(zoo(), tmp_path / "run:2"))).run is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_lora_run_starts_from_the_best_step_of_another_and_is_exported_later(zoo, tmp_path):
    options = {"checkpoint": config.Checkpoint(1, keep_best=True), "eval_data": [{"text": "cat"}], "eval_every": 1}
    first = online_config(config.GRPO, zoo, tmp_path, **options)
    jaxrlhf.run(first)
    shutil.rmtree(tmp_path / "run/export")
    actor = config.Model(f"{first.run_dir}:best", lora=config.LoRA(4), optimizer=OPTIMIZER)
    second = online_config(config.GRPO, zoo, tmp_path, run_dir=tmp_path / "second", actor=actor)
    jaxrlhf.run(replace(second, steps=1))
    merged = load_torch(jaxrlhf.run(second)).state_dict()
    best = load_torch(export(first.run_dir, tmp_path / "best", step="best")).state_dict()
    assert torch.equal(merged["model.norm.weight"], best["model.norm.weight"])

    exported = command("export", "--run", second.run_dir, "--out", tmp_path / "again")
    assert exported.returncode == 0, exported.stderr
    torch.testing.assert_close(load_torch(tmp_path / "again").state_dict(), merged)

    record = json.loads((file := tmp_path / "second/config.json").read_text())
    record["models"]["actor"]["base"]["path"] = f"{second.run_dir}:1"
    file.write_text(json.dumps(record))
    with pytest.raises(UserError, match="is recorded as its own base model"):
        ModelFiles(f"{second.run_dir}:1")

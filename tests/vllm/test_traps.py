"""Ways in which vLLM answers 200 and is wrong. Each test shows the fault on a real server, and what stops it."""

from dataclasses import replace

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.vllm.requirements import Requirements
from jaxrlhf.engines.vllm.server import Sampling, Server
from jaxrlhf.hf.export import HubTensors
from tests.harness import load, offline_config, our_logits, pair_rows
from tests.tiny import CHAT_TEMPLATE, make_tokenizer
from tests.vllm.helpers import AT_THE_START, BOLD, LATER, attached, leave_out, running, train_soundly, up, vllm_config

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


@pytest.fixture
def stage(zoo, tmp_path, tied_pair):
    with running(vllm_config(config.GRPO, zoo, tmp_path, attached(tied_pair[0]), tied=True)) as stage:
        yield stage


def skip_route(monkeypatch, skipped):
    call = Server.call
    monkeypatch.setattr(
        Server, "call", lambda s, m, route, *a, **k: None if skipped in route else call(s, m, route, *a, **k)
    )


def test_a_tied_output_head_stays_old_unless_it_is_sent(stage, monkeypatch):
    train_soundly(stage, 1, 2)
    leave_out(monkeypatch, "lm_head")
    with pytest.raises(jaxrlhf.RunError, match=LATER):
        stage.step(3)


def test_a_missing_tensor_is_noticed_before_anything_is_sent(stage, monkeypatch):
    train_soundly(stage, 1)
    merged, engine = HubTensors.merged, stage.collector.engine
    with monkeypatch.context() as patch:
        patch.setattr(HubTensors, "merged", lambda *a, **k: (t for t in merged(*a, **k) if "1.self_attn.k" not in t[0]))
        with pytest.raises(jaxrlhf.RunError, match=r"lack 1 tensor\(s\), such as model.layers.1.self_attn.k_proj"):
            stage.step(2)
    assert engine.transfer.bytes_sent == 0


def test_cached_prefixes_outlive_the_weights_unless_the_server_is_paused(stage, monkeypatch):
    train_soundly(stage, 1, 2)
    skip_route(monkeypatch, "/pause")
    with pytest.raises(jaxrlhf.RunError, match=LATER):
        stage.step(3)


def test_each_sample_has_its_own_seed(stage, tied_pair):
    def replies(position):
        episodes = stage.collector.collect(1, {"prompts": position})[0].episodes
        return [tuple(episode.completion_ids) for episode in episodes]

    stage.collector.stream._next_of = lambda source, position, count, left_out: [0, 1, 2]
    stage.collector.stream._datasets = [[stage.data.train[0][0]] * 3]
    first = replies(0)
    assert replies(3) != first == replies(0)
    assert all(len(set(first[group : group + 3])) > 1 for group in (0, 3, 6))
    batch = {"prompt": [[1, 70]] * 3, "seed": 1, "max_tokens": 6, "return_token_ids": True}
    choices = tied_pair[0].call("POST", "/v1/completions", batch)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 1


@pytest.fixture(scope="module")
def export(zoo, internlm2, tmp_path_factory):
    template = CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}today{% endif %}"
    model = config.Model(internlm2, optimizer=BOLD, trust_remote_code=True, chat_template=template)
    data = config.Source(pair_rows(10), chat_template_kwargs={"enable_thinking": False})
    settings = offline_config(config.SFT, zoo, tmp_path_factory.mktemp("sft"), model=model, data=data, steps=1)
    return str(jaxrlhf.run(settings))


@pytest.fixture(scope="module")
def careless(serve, export):
    """Serves an export as a user would, with vLLM's default log-probabilities and little room."""
    server = up(serve(export, "--max-model-len 48 --trust-remote-code --max-logprobs 320"))
    yield server
    server.stop()


def test_vllm_serves_an_export_of_internlm2_with_our_logits(careless, export, internlm2):
    ids = [1, 70, 80, 90, 100, 5, 300, 7]
    body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 320}
    rows = careless.call("POST", "/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
    theirs = np.array([[row[str(token)]["logprob"] for token in range(320)] for row in rows])

    def ours(folder):
        logits = our_logits(load(folder, trust_remote_code=True)[0], [ids])[0][:-1]
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    np.testing.assert_allclose(ours(export), theirs, atol=1e-4)
    assert np.abs(ours(internlm2) - theirs).mean() > 0.1
    assert (
        careless.call("POST", "/v1/completions", {"prompt": "red cat", "max_tokens": 4})["usage"]["prompt_tokens"] > 1
    )


def test_vllm_prompts_an_export_with_its_runs_template_variables_unless_told_otherwise(careless):
    for given, ending in (({}, "assistant\ntoday"), ({"enable_thinking": True}, "assistant\n")):
        body = {"messages": [{"role": "user", "content": "red"}], "chat_template_kwargs": given}
        assert make_tokenizer().decode(careless.call("POST", "/tokenize", body)["tokens"]).endswith(ending)


def careless_config(zoo, tmp_path, careless, export, **settings):
    actor = config.Model(export, trust_remote_code=True, **settings.pop("options", {}))
    return vllm_config(config.GRPO, zoo, tmp_path, attached(careless), actor=actor, **settings)


def test_default_logprobs_leave_out_the_temperature(zoo, tmp_path, careless, export, monkeypatch):
    short = [config.Source(str(tmp_path / "prompts.jsonl"))]
    settings = careless_config(zoo, tmp_path, careless, export, data=short, rollout={"temperature": 1.0})
    with pytest.raises(jaxrlhf.UserError, match=r"started with --logprobs-mode processed_logprobs\.$"):
        jaxrlhf.run(settings)
    monkeypatch.setattr(Requirements, "missing", lambda *_: [])
    engine = attached(careless, transfer="socket")
    with pytest.raises(jaxrlhf.UserError, match="needs servers started with --worker-extension-cls jaxrlhf_plugin"):
        jaxrlhf.run(replace(settings, rollout=replace(settings.rollout, engine=engine)))
    with pytest.raises(jaxrlhf.RunError, match=AT_THE_START):
        jaxrlhf.run(settings)


def test_a_reply_is_cut_to_the_room_that_is_left(zoo, tmp_path, careless, export):
    with pytest.raises(jaxrlhf.UserError, match=r"--max-model-len 1\d\d or more"):
        jaxrlhf.run(careless_config(zoo, tmp_path, careless, export, rollout={"max_new_tokens": 80}))
    with pytest.raises(jaxrlhf.RunError, match="cut a completion off after 8 of 20 tokens"):
        careless.complete(Request([70] * 40, 0, 1.0, 20), Sampling())


def test_other_missing_flags_are_named(zoo, tmp_path, careless, export):
    with pytest.raises(jaxrlhf.UserError, match="--enable-lora --max-lora-rank 32"):
        jaxrlhf.run(careless_config(zoo, tmp_path, careless, export, options={"lora": config.LoRA(20)}))
    with pytest.raises(jaxrlhf.UserError, match=rf"--model \S+llama\S+ \(it runs {export}\)"):
        jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, attached(careless), run_dir=tmp_path / "other"))

"""PPO and GRPO through running servers."""

import threading
import time
from dataclasses import replace

import httpx
import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.vllm import engine as vllm_engine
from jaxrlhf.engines.vllm.server import Sampling, Server
from tests.agents.helpers import Echo
from tests.commands import shrunk
from tests.functions import odd_share, troubled
from tests.harness import OPTIMIZER, on_two_hosts, pair_rows, phrases
from tests.stages.following import run_ours, run_plain, worst_distance
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch, read_jsonl, write_jsonl
from tests.vllm.helpers import BOLD, assert_on_policy, attached, model, running, samples_of, vllm_config

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]
LORA = config.LoRA(4, alpha=6)


def assert_holds(server, export):
    """The server's samples have the log-probabilities that PyTorch gives them under the export."""
    reply = server.complete(Request(prompt := [1, 70, 80, 90], 0, 1.0, 8), Sampling())
    np.testing.assert_allclose(reply.logprobs, policy_of(load_torch(export), prompt, reply.ids)[0].detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *((config.GRPO, variant) for variant in ("tied", "untied", "lora")),
        (config.PPO, "untied"),
        *(pytest.param(config.PPO, variant, marks=pytest.mark.exhaustive) for variant in ("tied", "lora")),
    ],
)
def test_the_gap_stays_small_while_the_weights_move_and_after_a_resume(request, zoo, tmp_path, kind, variant):
    server = request.getfixturevalue("tied_pair")[0] if variant == "tied" else request.getfixturevalue("untied")
    options = {"tied": variant == "tied", "lora": LORA if variant == "lora" else None}
    settings = vllm_config(kind, zoo, tmp_path, attached(server), **options)
    jaxrlhf.run(settings)
    jaxrlhf.run(replace(settings, steps=5))
    assert_on_policy(tmp_path, 5)
    assert len(server.call("GET", "/v1/models")["data"]) == 1  # No adapter is left behind.


def test_embeddings_that_train_beside_lora_reach_the_server(zoo, tmp_path, untied):
    lora = replace(LORA, train_embeddings=True)
    jaxrlhf.run(settings := vllm_config(config.GRPO, zoo, tmp_path, attached(untied), lora=lora))
    assert_on_policy(tmp_path, settings.steps)


@pytest.mark.usefixtures("quick_servers")
def test_the_shipped_config_runs_on_tiny_models(zoo, tmp_path, untied):
    shipped = load_config("ppo_vllm")
    small = shrunk(shipped, zoo, write_jsonl(tmp_path / "rows.jsonl", pair_rows(20)))
    rollout = replace(small.rollout, engine=attached(untied, max_staleness=shipped.rollout.max_staleness))
    actor = replace(small.actor, path=model(zoo))
    jaxrlhf.run(replace(small, run_dir=tmp_path / "run", steps=2, actor=actor, rollout=rollout))
    assert [line["sampler/staleness"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [0, 1]


def test_only_the_adapter_travels_even_over_a_quantised_base(zoo, tmp_path, untied):
    actor = config.Model(model(zoo), optimizer=BOLD, lora=LORA, quantize="int8")
    with running(vllm_config(config.GRPO, zoo, tmp_path, attached(untied), actor=actor)) as stage:
        gaps = [stage.step(step).metrics["sampler/logprob_gap"] for step in (1, 2, 3)]
        adapter = stage.actor.model.network.trainable.values()
        assert stage.collector.engine.transfer.bytes_sent == sum(4 * weight.size for weight in adapter)
        assert len(untied.call("GET", "/v1/models")["data"]) == 2
    assert max(gaps) < 1e-3


def counted(server, metric="request_success_total"):
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{metric}"))


def test_two_servers_both_get_work_and_new_weights(zoo, tmp_path, tied_pair):
    before = np.array([counted(server) for server in tied_pair])
    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(2)))]
    rollout = {"prompts_per_step": 4, "samples_per_prompt": 8}
    engine = attached(*tied_pair)
    options = {"eval_data": held_out, "eval_samples": 3, "eval_temperature": 0.4}
    export = jaxrlhf.run(vllm_config(config.GRPO, zoo, tmp_path, engine, tied=True, rollout=rollout, **options))
    lines, trained = read_jsonl(tmp_path / "run/evaluations/step_000003.jsonl"), load_torch(export)
    assert len(lines) == 6 and lines[0]["prompt"] == lines[2]["prompt"] != lines[3]["prompt"]
    for line in lines:
        expected = policy_of(trained, line["prompt_ids"], line["completion_ids"], 0.4)[0]
        np.testing.assert_allclose(line["logprobs"], expected.detach(), atol=1e-3)
    first, second = [counted(server) for server in tied_pair] - before
    assert min(first, second) >= 3 * 16 + 6 * 4  # Half of each batch, and the probes.
    assert_on_policy(tmp_path, 3)
    for server in tied_pair:
        assert_holds(server, export)


@pytest.mark.exhaustive
def test_a_trainer_of_two_hosts(zoo, tmp_path, tied_pair):
    rewards = [config.RewardFunction(troubled), config.RewardModel(zoo(head="score"))]
    settings = vllm_config(config.GRPO, zoo, tmp_path, attached(*tied_pair), tied=True, rewards=rewards)
    statuses, messages = on_two_hosts(tmp_path, settings)
    assert statuses == [0, 0], messages
    assert_on_policy(tmp_path, 3)


@pytest.mark.parametrize("kind", [config.PPO, config.GRPO])
@pytest.mark.parametrize("mismatch", ["top_p", "staleness"])
@pytest.mark.usefixtures("quick_servers")
def test_the_samplers_logprobs_only_weigh_the_loss(zoo, tmp_path, untied, kind, mismatch):
    """The plain version takes its old log-probabilities from PyTorch, and the sampler's only for capped weights."""
    engine = attached(untied, max_staleness=int(mismatch == "staleness"))
    actor = config.Model(model(zoo), optimizer=replace(OPTIMIZER, learning_rate=0.03))
    rollout = {"top_p": 0.6} if mismatch == "top_p" else {}
    settings = vllm_config(kind, zoo, tmp_path, engine, actor=actor, rollout=rollout, importance_cap=1.1, steps=2)
    settings = replace(settings, truncation_correction=False)  # Or top_p would be no mismatch.
    gradients, steps, _ = run_ours(settings)
    assert worst_distance(gradients, run_plain(settings, steps)) < 3e-4
    assert worst_distance(gradients, run_plain(replace(settings, importance_correction=False), steps)) > 0.01
    metrics = steps[-1][0].metrics
    assert 0.02 < metrics["sampler/logprob_gap"] <= metrics["sampler/logprob_gap_p99"]
    assert metrics["actor/clip_fraction"] == 0 and (metrics["sampler/capped"] > 0) == (mismatch == "staleness")


@pytest.mark.usefixtures("quick_servers")
def test_a_stale_run_resumes_with_the_batch_that_was_in_flight(zoo, tmp_path, untied):
    def prompts(folder):
        return [[line["prompt"] for line in samples_of(folder, step)] for step in range(1, 6)]

    def failing_once(completion_ids):
        if len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 2 and not resumed:
            raise ValueError("no score today")
        return odd_share(completion_ids)

    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(2)))]
    options = {"steps": 5, "checkpoint": config.Checkpoint(1), "eval_data": held_out, "eval_every": 4}
    engine, rewards, resumed = attached(untied, max_staleness=1), [config.RewardFunction(failing_once)], False
    settings = vllm_config(config.GRPO, zoo, tmp_path, engine, rewards=rewards, **options)
    with pytest.raises(jaxrlhf.RunError, match="no score today"):
        jaxrlhf.run(settings)
    resumed = True
    jaxrlhf.run(settings)
    (other := tmp_path / "other").mkdir()
    jaxrlhf.run(vllm_config(config.GRPO, zoo, other, config.JaxSampler(), steps=5, eval_data=held_out))
    assert prompts(tmp_path) == prompts(other)
    versions = [{line["weights_version"] for line in samples_of(tmp_path, step)} for step in range(1, 6)]
    assert versions == [{0}, {0}, {2}, {2}, {3}]
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["sampler/staleness"] for line in lines] == [0, 1, 0, 1, 1]
    assert [line["sampler/logprob_gap"] < 1e-3 for line in lines] == [True, False, True, False, False]
    assert {line["weights_version"] for line in read_jsonl(tmp_path / "run/evaluations/step_000004.jsonl")} == {4}


def test_a_completion_in_flight_goes_on_under_the_next_weights(zoo, tmp_path, untied, monkeypatch):
    """The server is asked for the second step's completions only when the sync is about to interrupt them."""
    syncing, complete, interrupt = threading.Event(), Server.complete, Server.interrupt

    def waiting_for_the_sync(server, request, sampling):
        assert request.group < 3 or syncing.wait(60)
        return complete(server, request, sampling)

    def after_some_tokens(server):
        before = counted(server, "generation_tokens_total")
        while not syncing.is_set() or (is_first and counted(server, "generation_tokens_total") < before + 18):
            syncing.set()
            time.sleep(0.002)
        is_first.clear()
        interrupt(server)

    is_first = [True]
    monkeypatch.setattr(Server, "complete", waiting_for_the_sync)
    monkeypatch.setattr(Server, "interrupt", after_some_tokens)
    rollout = {"stop_token_ids": [], "max_new_tokens": 70}
    with running(vllm_config(config.GRPO, zoo, tmp_path, attached(untied, max_staleness=1), rollout=rollout)) as stage:
        stage.step(1)
        lines = stage.step(2).samples
    initial = load_torch(model(zoo))
    for line in lines:
        expected = policy_of(initial, line["prompt_ids"], line["completion_ids"], 0.7)[0].detach().numpy()
        is_old = np.array(line.get("versions", [line["weights_version"]] * 70)) == 0
        gaps = np.abs(expected - line["logprobs"])
        assert gaps[is_old].max(initial=0) < 1e-3 and (is_old.all() or gaps[~is_old].mean() > 0.02)
    assert any("versions" in line for line in lines)


def test_episodes_take_their_turns_while_a_step_trains(zoo, tmp_path, untied):
    first_step_taken, ended = threading.Event(), threading.Semaphore(0)

    class Game(Echo):
        def reset(self, prompt):
            self.is_ahead = prompt not in first

        def step(self, message):
            assert not self.is_ahead or first_step_taken.wait(60)
            step = super().step(message)
            if step.done and self.is_ahead:
                ended.release()
            return step

    rollout = {"environment": Game, "max_episode_tokens": 100, "max_prompt_tokens": 28, "stop_token_ids": None}
    rows = [{"prompt": text} for text in phrases(30, longest=2)]
    engine = attached(untied, max_staleness=2)
    with running(vllm_config(config.GRPO, zoo, tmp_path, engine, rollout=rollout, data=rows, rewards=[])) as stage:
        first = [prompt.content for prompt in stage.collector.stream.take(0, 3)]
        stage.collector.collect(1, stage.counters)
        first_step_taken.set()
        assert all(ended.acquire(timeout=60) for _ in range(18))  # With no call of the main thread.
        metrics = [stage.step(step).metrics for step in (2, 3)]
    assert [(line["sampler/staleness"], line["episode/turns"]) for line in metrics] == [(1, 3), (2, 3)]


def test_scoring_starts_while_replies_are_still_to_come(zoo, tmp_path, untied, monkeypatch):
    """The cap on requests is on all of them together, too."""
    scored, complete, late = threading.Event(), Server.complete, []
    under_way, counts = [], []
    monkeypatch.setattr(vllm_engine, "REQUESTS_AT_ONCE", 4)

    def reward(completion_ids):
        scored.set()
        return odd_share(completion_ids)

    def holding_one_back(server, request, sampling):
        under_way.append(request)
        counts.append(len(under_way))
        if sampling.stop_ids and not late:
            late.append(request)
            assert scored.wait(60)
        result = complete(server, request, sampling)
        under_way.remove(request)
        return result

    monkeypatch.setattr(Server, "complete", holding_one_back)
    rewards = [config.RewardFunction(reward)]
    with running(vllm_config(config.GRPO, zoo, tmp_path, attached(untied), rewards=rewards)) as stage:
        lines = stage.step(1).samples
    assert max(counts) == 4 < len(lines)
    assert late and [line["reward"] for line in lines] == odd_share([line["completion_ids"] for line in lines])


def test_only_the_runs_stop_tokens_end_a_reply_and_any_of_them_does(zoo, tmp_path, untied):
    stops = list(range(200, 230))  # The model's own end token, 0, is not among them.
    rollout = {"stop_token_ids": stops, "max_new_tokens": 24, "samples_per_prompt": 40, "temperature": 2.0}
    with running(vllm_config(config.GRPO, zoo, tmp_path, attached(untied), rollout=rollout)) as stage:
        lines = stage.step(1).samples
    replies = [line["completion_ids"] for line in lines]
    assert [line["finished"] for line in lines] == [ids[-1] in stops for ids in replies]
    assert not any(token in stops for ids in replies for token in ids[:-1])
    assert len({ids[-1] for ids in replies} & set(stops)) > 10 and any(0 in ids[:-1] for ids in replies)

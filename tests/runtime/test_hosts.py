"""Two real processes of two devices each, on loopback."""

import time
from dataclasses import replace

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from tests.functions import above_the_worst, troubled
from tests.harness import (
    assert_alike,
    command,
    free_address,
    offline_config,
    on_two_hosts,
    online_config,
    pair_rows,
    torch_logits,
    write_config,
)
from tests.marks import exhaustive
from tests.tiny import load_torch, read_jsonl, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_devices")]


def five_held_out_rows(folder):
    return [config.Source(write_jsonl(folder / "held_out.jsonl", pair_rows(5, seed=7)))]


@pytest.mark.parametrize("kind", [config.PPO, *exhaustive(config.Distill, config.SFT, config.RewardTraining)])
def test_two_hosts_give_the_samples_and_metrics_of_one(zoo, tmp_path, monkeypatch, kind):
    options = {"steps": 3, "eval_data": five_held_out_rows(tmp_path)}
    if is_online := issubclass(kind, config.Online):
        rewards = [config.RewardFunction(troubled), config.RewardModel(zoo(head="score"))]
        # With one prompt a step, the first host's share of the rewards is empty.
        rollout = {"prompts_per_step": 1, "samples_per_prompt": 8} if kind is config.Distill else {}
        if kind is config.Distill:  # It does all that GRPO does, and more.
            options |= {"teacher": zoo(seed=2), "advantage": above_the_worst, "eval_samples": 2, "kl": config.KL()}
        settings = online_config(kind, zoo, tmp_path, rewards=rewards, rollout=rollout, **options)
    else:
        settings = offline_config(kind, zoo, tmp_path, checkpoint=config.Checkpoint(1, keep=3), **options)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    alone = jaxrlhf.run(replace(settings, run_dir=tmp_path / "alone"))
    fork = ("--fork", f"{alone.parent}:1") if kind is config.SFT else ()
    statuses, messages = on_two_hosts(tmp_path, settings, arguments=fork)
    assert statuses == [0, 0], messages
    assert "step 3/3" in messages[0] and "step 3/3" not in messages[1] and ("step 1/3" in messages[0]) != bool(fork)
    # A step's only group is split over the two shards, and each of them prefills its prompt.
    assert_alike(tmp_path / "run", tmp_path / "alone", prefills=2 if kind is config.Distill else 1)
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["eval/count"] == 5
    head = "score" if kind is config.RewardTraining else "language"
    np.testing.assert_allclose(
        *(torch_logits(load_torch(e, head), [1, 7, 9]) for e in (tmp_path / "run/export", alone)), atol=1e-3
    )
    if is_online:
        calls = [sum(map(int, (tmp_path / f"calls{host}").read_text().split())) for host in ("", 0, 1)]
        assert calls[0] == calls[1] + calls[2] and min(calls) > 0
        samples = [line for file in (tmp_path / "run/rollouts").iterdir() for line in read_jsonl(file)]
        long_replies = [tuple(line["completion_ids"]) for line in samples if len(line["completion_ids"]) > 2]
        assert len(set(long_replies)) == len(long_replies) > 5


@pytest.mark.exhaustive
def test_sequences_split_over_two_hosts_with_offloading_give_the_results_of_one_device(zoo, tmp_path):
    settings = online_config(config.GRPO, zoo, tmp_path, steps=3, checkpoint=config.Checkpoint(1))
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "alone"))
    actor = replace(settings.actor, remat="offload", optimizer=replace(settings.actor.optimizer, offload=True))
    statuses, messages = on_two_hosts(tmp_path, replace(settings, actor=actor), mesh=config.Mesh(sequence=4))
    assert statuses == [0, 0], messages
    assert_alike(tmp_path / "run", tmp_path / "alone")


def test_a_signal_to_one_host_stops_both_at_one_step_and_one_host_can_go_on(zoo, tmp_path, monkeypatch):
    settings = online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=[config.RewardFunction(troubled)])
    statuses, messages = on_two_hosts(tmp_path, settings, trouble="SIGTERM")
    assert statuses == [75, 75] and all("saved after step 3" in text for text in messages), messages
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    jaxrlhf.run(settings), jaxrlhf.run(replace(settings, run_dir=tmp_path / "alone"))
    assert_alike(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(("trouble", "words"), [*exhaustive(("raise", "no score today")), ("hang", "within 2 s")])
def test_trouble_on_one_host_ends_both_with_the_last_step_saved(zoo, tmp_path, trouble, words):
    rewards = [config.RewardFunction(troubled, timeout=2, retries=0)]
    settings = online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=rewards)
    statuses, messages = on_two_hosts(tmp_path, settings, trouble=trouble)
    assert statuses == [1, 1] and (tmp_path / "run/checkpoints/2").exists(), messages
    assert all(
        "On host 1: The reward troubled" in text and words in text and "the completion" in text for text in messages
    )


@pytest.mark.exhaustive
def test_a_host_that_jax_aborts_because_the_first_is_lost_gives_one_message(zoo, tmp_path):
    """The second host is inside its reward and in no collective, so Python never hears of the loss."""
    settings = online_config(config.GRPO, zoo, tmp_path, steps=5, rewards=[config.RewardFunction(troubled)])
    statuses, messages = on_two_hosts(tmp_path, settings, trouble="hang", variables=({"TROUBLE": "SIGKILL"}, {}))
    assert all(statuses) and messages[1].count("Error: Another host has ended") == 1, messages
    assert "stack trace" not in messages[1] and "Traceback" not in messages[1]


@pytest.mark.parametrize("difference", ["run_dir", "seed"])
def test_hosts_that_differ_are_refused_at_the_start(zoo, tmp_path, difference):
    settings = offline_config(config.SFT, zoo, tmp_path)
    other, words = {"run_dir": (tmp_path / "own", "does not see"), "seed": (1, "seed was 0 and is 1")}[difference]
    statuses, messages = on_two_hosts(tmp_path, settings, second_settings=replace(settings, **{difference: other}))
    assert statuses == [2, 2] and all(words in text and "Loading" not in text for text in messages), messages


@pytest.mark.parametrize("index", [0, 1])
def test_a_cluster_that_cannot_be_reached_is_never_a_local_run(zoo, tmp_path, index):
    file, start = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path)), time.monotonic()
    cluster = ("--coordinator", free_address(), "--num-processes", 2, "--process-id", index, "--join-timeout", 2)
    result = command("train", "--config", file, *cluster)
    assert result.returncode != 0 and time.monotonic() - start < 120 and not (tmp_path / "run").exists()
    assert index == 0 or (result.returncode == 1 and "did not answer within 2 s" in result.stderr)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.exhaustive
def test_a_compilation_cache_is_used_by_all_hosts_or_by_none(zoo, tmp_path, is_shared):
    """On GPUs, a host that finds a program in its cache would leave the others waiting for its share of the tuning."""
    caches = [tmp_path / f"cache{0 if is_shared else host}" for host in range(2)]
    variables = [{"JAX_COMPILATION_CACHE_DIR": str(cache)} for cache in caches]
    statuses, messages = on_two_hosts(tmp_path, offline_config(config.SFT, zoo, tmp_path, steps=1), variables=variables)
    assert statuses == [0, 0] and ("are not cached" in messages[0]) != is_shared, messages
    assert bool(list(caches[0].glob("jit_accumulate*"))) == is_shared and not list(tmp_path.glob("cache*/.shared*"))

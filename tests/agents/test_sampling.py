"""Episodes of three turns through the real sampler."""

import random
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from tests.agents.checks import assert_logprobs_are_torch_s, first_step
from tests.agents.helpers import Echo, environments_turns
from tests.agents.setups import agent_config
from tests.harness import assert_same_run, command, on_two_hosts, online_config, start, write_config
from tests.stages.following import TOLERANCE, run_ours, run_plain, worst_distance
from tests.tiny import make_tokenizer, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
ECHO = {"environment": Echo}


@pytest.mark.parametrize("kind", [config.PPO, config.GRPO])
def test_a_whole_step_matches_plain_pytorch(zoo, tmp_path, kind):
    options = {"gamma": 0.9, "gae_lambda": 0.8} if kind is config.PPO else {"importance_correction": True}
    settings = agent_config(kind, zoo, tmp_path, rollout=ECHO, entropy_coef=0.1, kl=config.KL(0.3), **options)
    gradients, steps, advantages = run_ours(settings)
    plain, outcome = run_plain(settings, steps), steps[-1][0]
    assert outcome.metrics["episode/turns"] > 2.5
    assert worst_distance(gradients, plain) < TOLERANCE
    for index, expected in plain.advantages.items():
        np.testing.assert_allclose(advantages[-1][index, : len(expected)], expected, atol=1e-3)
    found = [outcome.metrics[name] for name in ("kl/mean", "actor/entropy", "sampler/logprob_gap_max")]
    np.testing.assert_allclose(found, [plain.kl, plain.entropy[-1], 0], atol=1e-4)
    unsampled = sum(line["completion_mask"].count(0) for line in outcome.samples)
    assert outcome.metrics["sampler/appended_tokens"] == unsampled


@pytest.mark.parametrize(
    "model", ["llama", pytest.param("gemma2", marks=pytest.mark.slow), pytest.param("qwen3_5", marks=pytest.mark.slow)]
)
def test_when_answers_come_changes_no_bit(zoo, tmp_path, monkeypatch, model):
    """Also with so few slots and pages that episodes wait for both, and lose their earlier turns' pages."""

    class Wordy(Echo):
        def step(self, message):
            return (step := super().step(message))._replace(observation=step.observation + " dog" * 25)

    found, prefilled = [], []
    for engine in (config.JaxSampler(), config.JaxSampler(slots=5, cache_tokens=9 * 32)):
        rollout = {"environment": Wordy, "engine": engine, "prompts_per_step": 4, "samples_per_prompt": 4}
        with (stage := start(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, model=model))[0]).running():
            runs = []
            for nap in (0, 0.03, 0.1):
                monkeypatch.setenv("NAP", str(nap))
                runs.append(stage.collector.collect(1, dict(stage.counters))[0].episodes)
        assert all([e.as_line() for e in run] == [e.as_line() for e in runs[0]] for run in runs)
        found.append(runs[0])
        prefilled.append(stage.collector.engine.take_metrics()["perf/prefilled_tokens"])
    assert prefilled[0] < prefilled[1]
    assert [episode.completion_ids for episode in found[0]] == [episode.completion_ids for episode in found[1]]
    assert_logprobs_are_torch_s(stage.actor.model.folder.name, found[1])


def test_a_slow_answer_holds_up_only_its_own_episode(zoo, tmp_path):
    ended = []

    class OneWaits(Echo):
        made = 0

        def reset(self):
            self.is_slow, OneWaits.made = OneWaits.made == 0, OneWaits.made + 1

        def step(self, message):
            deadline = time.monotonic() + 30
            while self.is_slow and len(ended) < 8 and time.monotonic() < deadline:
                time.sleep(0.01)
            ended.extend([self.is_slow] * (step := super().step(message)).done)
            return step

    first_step(agent_config(config.GRPO, zoo, tmp_path, rollout={"environment": OneWaits}))
    assert ended == [False] * 8 + [True]


@pytest.mark.slow
def test_a_stop_string_ends_a_turn_with_the_token_that_completes_it(zoo, tmp_path):
    tokenizer = make_tokenizer()
    long = {"max_new_tokens": 40, "stop_token_ids": [], "prompts_per_step": 6}
    free, _ = first_step(online_config(config.GRPO, zoo, tmp_path, rollout=long))
    stops = [
        "e",
        tokenizer.decode(
            next(e.completion_ids[15:17] for e in free if tokenizer.decode(e.completion_ids[15:17]).isascii())
        ),
    ]
    stopped, _ = first_step(online_config(config.GRPO, zoo, tmp_path, rollout=long | {"stop": stops}))
    for whole, episode in zip(free, stopped, strict=True):
        ends = (n for n in range(41) if any(stop in tokenizer.decode(whole.completion_ids[:n]) for stop in stops))
        end = next(ends, None)
        assert (episode.completion_ids, episode.finished) == (whole.completion_ids[:end], end is not None)
        assert whole.completion.startswith(episode.completion.rstrip("\ufffd"))
    assert any("e" in episode.completion[-8:] for episode in stopped if episode.finished)

    rollout = ECHO | {"stop": ["e", "s"], "stop_token_ids": [], "max_new_tokens": 60, "max_episode_tokens": 300}
    episodes, stage = first_step(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, model="gemma2"))
    assert all(
        tokenizer.decode(e.completion_ids).count("<|end|>\n<|turn|>user") == len(e.turn_lengths) - 1 for e in episodes
    )
    assert max(len(episode.turn_lengths) for episode in episodes) == 3
    assert_logprobs_are_torch_s(stage.actor.model.folder.name, episodes)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_play_the_same_episodes_as_one(zoo, tmp_path):
    settings = agent_config(config.GRPO, zoo, tmp_path, rollout=ECHO, rewards=[environments_turns], eval_fraction=0.3)
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "alone"))
    statuses, messages = on_two_hosts(tmp_path, settings, variables=({"NAP": "0.05"}, {"NAP": "0.2"}))
    assert statuses == [0, 0], messages
    for file in ("rollouts/step_000002.jsonl", "evaluations/step_000002.jsonl"):
        one, two = (read_jsonl(tmp_path / run / file) for run in ("alone", "run"))
        assert [(x["completion_ids"], x["rewards"]) for x in one] == [(x["completion_ids"], x["rewards"]) for x in two]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_five_kills_leave_the_run_bit_for_bit(zoo, tmp_path):
    settings = agent_config(config.PPO, zoo, tmp_path, rollout=ECHO, steps=14, checkpoint=config.Checkpoint(2))
    unbroken = write_config(tmp_path / "unbroken.py", replace(settings, run_dir=tmp_path / "unbroken"))
    assert command("train", "--config", unbroken).returncode == 0
    file, metrics = write_config(tmp_path / "config.py", settings), tmp_path / "run/metrics.jsonl"
    for kill, number in enumerate([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, *[signal.SIGKILL] * 3], 1):
        process = command("train", "--config", file, wait=False, env={"NAP": "0.15"})
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= 2 * kill):
            time.sleep(0.01)
        time.sleep(random.Random(kill).uniform(0, 0.3))
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode
    assert command("train", "--config", file, env={"NAP": "0.05"}).returncode == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")

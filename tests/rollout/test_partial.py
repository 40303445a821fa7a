"""`extra_prompts`: steps that do not wait for their longest completions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.engines.engine import Result
from jaxrlhf.rollout.partial import PartialRollouts, has_backlog
from tests.harness import OPTIMIZER, online_config, phrases, start, torch_logits, untimed
from tests.tiny import load_torch, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
ROLLOUT = {"extra_prompts": 4, "max_new_tokens": 40, "stop_token_ids": list(range(20))}


def settings_for(zoo, folder, rollout=None, **options):
    options = {"data": [{"text": text} for text in phrases(60)], "kl": config.KL(0), "steps": 6} | options
    return online_config(config.GRPO, zoo, folder, rollout=ROLLOUT | (rollout or {}), **options)


def lines_of(settings):
    stage = start(settings)[0]
    return [stage.step(step).samples for step in range(1, settings.steps + 1)]


@pytest.mark.slow
def test_under_fixed_weights_the_completions_are_those_of_waiting_whatever_the_slots(zoo, tmp_path):
    frozen = config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=1e-30))
    waiting = lines_of(settings_for(zoo, tmp_path, {"extra_prompts": 0}, actor=frozen, steps=8))
    expected = [(line["prompt"], line["completion_ids"]) for lines in waiting for line in lines]
    engines = (config.JaxSampler(), config.JaxSampler(slots=2, cache_tokens=1))
    first, second = (lines_of(settings_for(zoo, tmp_path, {"engine": engine}, actor=frozen)) for engine in engines)
    found = [(line["prompt"], line["completion_ids"]) for lines in first for line in lines]
    assert found == [(line["prompt"], line["completion_ids"]) for lines in second for line in lines]
    assert found != expected[: len(found)] and all(line in expected for line in found)
    assert all(line in found for line in expected[:27])  # The first three steps' prompts are overdue by the sixth.
    assert 0 < max(step - line["weights_version"] for step, lines in enumerate(first) for line in lines) <= 4


def test_each_token_keeps_the_probability_of_the_weights_that_drew_it_and_the_loss_corrects_for_that(zoo, tmp_path):
    settings = settings_for(zoo, tmp_path, actor=config.Model(zoo(), optimizer=replace(OPTIMIZER, learning_rate=0.03)))
    (stage, corrected), (other, uncorrected) = start(settings), start(replace(settings, importance_correction=False))
    stage.step(1), other.step(1), other.step(2)
    outcome, theirs, mixed = stage.step(2), load_torch(zoo()), 0
    for line in outcome.samples:
        ids, prompt = line["completion_ids"], line["prompt_ids"]
        logits = torch.tensor(torch_logits(theirs, prompt + ids)[len(prompt) - 1 : -1])
        is_old = np.abs(logits.log_softmax(-1)[range(len(ids)), ids].numpy() - line["logprobs"]) < 1e-5
        assert is_old[0] == (line["weights_version"] == 0) and is_old.tolist() == sorted(is_old, reverse=True)
        mixed += is_old[0] and not is_old[-1]
    assert mixed and outcome.metrics["sampler/staleness"] > 0 and outcome.metrics["sampler/logprob_gap"] > 1e-3
    name = next(iter(corrected["actor"][1]))
    assert not np.allclose(corrected["actor"][1][name], uncorrected["actor"][1][name], rtol=1e-3, atol=0)


def test_a_resume_is_exact_and_without_extra_prompts_those_left_over_are_still_used(zoo, tmp_path):
    whole, parts = (settings_for(zoo, tmp_path, run_dir=tmp_path / name, steps=4) for name in ("whole", "parts"))
    for settings in (whole, replace(parts, steps=2), parts):
        jaxrlhf.run(settings)
    for name in ("rollouts/step_000003.jsonl", "rollouts/step_000004.jsonl", "export/model.safetensors"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "parts" / name).read_bytes()
    assert untimed(jaxrlhf.read_metrics(whole.run_dir)) == untimed(jaxrlhf.read_metrics(parts.run_dir))

    jaxrlhf.run(replace(parts, steps=7, rollout=replace(parts.rollout, extra_prompts=0)), allow_changes=True)
    used = [line["prompt"] for file in (tmp_path / "parts/rollouts").iterdir() for line in read_jsonl(file)[::3]]
    stream = start(parts)[0].collector.stream
    assert sorted(used) == sorted(prompt.content for block in range(7) for prompt in stream.take(3 * block, 3))


def test_a_step_ends_at_the_worked_token_and_waits_for_a_group_that_is_too_old(zoo, tmp_path):
    class Scripted:
        def submit(self, requests, version):
            self.left = {request: lengths[request.seed] - len(request.sampled) for request in requests}

        def poll(self, version):
            return {request: Result([7] * count, [0.0] * count, "stop") for request, count in self.left.items()}

        def release(self):
            pass

    settings = settings_for(
        zoo, tmp_path, {"prompts_per_step": 1, "samples_per_prompt": 2, "extra_prompts": 1, "max_age": 2}
    )
    draw, counters, steps = start(settings)[0].collector._draw, {"prompts": 0}, []
    pairs = [(30, 2), (3, 4), (5, 1), (2, 9), (1, 1)]
    lengths = {r.seed: size for block, pair in enumerate(pairs) for r, size in zip(draw(block)[1], pair, strict=True)}
    partial = PartialRollouts(settings.rollout, [], Scripted(), draw)
    for version in range(4):
        steps.append([(len(episode.completion_ids), episode.versions) for episode in partial.take(counters, version)])
        counters["prompts"] += 1
    # The first group gains 4 tokens, and is then due. Meanwhile the third ends, so the next step needs no token.
    assert steps == [[(3, [0]), (4, [0])], [(30, [0, 1]), (2, [0])], [(5, [1]), (1, [1])], [(1, [3]), (1, [3])]]
    assert has_backlog(counters)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(UserError, match="needs the JAX sampler"):
        config.Rollout(extra_prompts=1, engine=config.VLLM())
    with pytest.raises(UserError, match="Raise it to 3"):
        config.Rollout(4, extra_prompts=9, max_age=2)

"""`jaxrlhf.Policy`: its verbs against PyTorch, its run folder, and misuse."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxrlhf
from jaxrlhf import RunError, UserError, config
from jaxrlhf.clean import clean
from jaxrlhf.engines.jax.engine import JaxEngine
from jaxrlhf.episodes import episodes as saved_episodes
from jaxrlhf.export import export
from jaxrlhf.report import report
from jaxrlhf.status import status
from jaxrlhf.storage.run_folder import RunFolder
from tests.agents.helpers import Echo
from tests.harness import distance, free_address, untimed
from tests.marks import EXHAUSTIVE
from tests.own_loop.comparisons import PLAIN_DESCENT, gradient_between, torch_gradient, torch_logprobs
from tests.own_loop.loop import PROMPTS, open_policy, train
from tests.tiny import load_torch

pytestmark = pytest.mark.usefixtures("few_devices")

CHAT = [
    {"role": "user", "content": "red"},
    {"role": "assistant", "content": "cat"},
    {"role": "user", "content": "blue"},
    {"role": "assistant", "content": "dog runs"},
]


def not_finite(inputs):
    return inputs.logprobs / (inputs.advantages - 7)


def test_the_verbs_agree_with_pytorch_and_misuse_changes_nothing(zoo, tmp_path):
    policy = open_policy(zoo(), tmp_path, optimizer=PLAIN_DESCENT, temperature=0.7)
    sampled = policy.sample(PROMPTS, samples=2, max_new_tokens=5)
    assert [episode.prompt for episode in sampled[::2]] == [*PROMPTS[:2], "dog"]
    assert sampled[-1].columns == {"answer": 3} and isinstance(sampled[0], jaxrlhf.Episode)
    assert all(hasattr(sampled[0], field) for field in sampled[0].as_line())
    assert [(episode.group, episode.step) for episode in sampled[::2]] == [(0, 1), (1, 1), (2, 1)]
    assert sampled[0].row == sampled[1].row and len({episode.row for episode in sampled}) == 3
    given = policy.encode(CHAT)
    [continued] = policy.sample([CHAT[:2]], max_new_tokens=1, continue_final_message=True)
    assert continued.prompt_ids == given.prompt_ids + given.completion_ids[: given.turn_lengths[0] - 1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo())
    assert tokenizer.decode(np.compress(given.completion_mask, given.completion_ids)) == "cat<|end|>dog runs<|end|>"
    assert tokenizer.decode(given.prompt_ids + given.completion_ids) + "\n" == tokenizer.apply_chat_template(
        CHAT, tokenize=False
    )
    assert (given.messages, given.prompt, given.completion) == (CHAT, CHAT[:1], "dog runs")

    advantages = [0.5, -1, np.linspace(-1, 2, len(sampled[2].completion_ids)), 0, 3, 1]
    policy.forward_backward(sampled, advantages)
    too_long = dataclasses.replace(given, completion_ids=[5] * 70, completion_mask=[True] * 70, logprobs=[0.0] * 70)
    for misuse, words in [
        (lambda: policy.sample("red cat"), "must be a list"),
        (lambda: policy.sample(CHAT[:1]), "one conversation"),
        (lambda: policy.sample(["red", ""]), r"prompts\[1\] cannot be used: the prompt is empty"),
        (lambda: policy.sample(["red"], max_new_tokens=60), "max_new_tokens=60, that is over max_tokens=64"),
        (lambda: policy.sample(["red " * 80]), "over max_tokens=64"),
        (lambda: policy.sample(["red"], samples=0), "at least 1"),
        (lambda: policy.sample(["red"], temperature=2), "does not take `temperature`"),
        (lambda: policy.sample(["red"], enviroment=Echo), "Did you mean 'environment'"),
        (lambda: policy.encode(CHAT[:1]), "no response"),
        (lambda: policy.encode(CHAT * 9), "over max_tokens=64"),
        (lambda: policy.logprobs([too_long]), "over max_tokens=64"),
        (lambda: policy.logprobs(given), "must be a list"),
        (lambda: policy.forward_backward([]), "no token"),
        (lambda: policy.forward_backward([CHAT]), "from `sample` or `encode`"),
        (lambda: policy.forward_backward([given]), "cross_entropy"),
        (lambda: policy.forward_backward(sampled, np.ones((3, 2))), "3 entries for 6 episodes"),
        (lambda: policy.forward_backward(sampled[:1], {0: 1.0}), "not a dict"),
        (lambda: policy.forward_backward(sampled[:1], [np.ones(9)]), r"shape \(9,\)"),
        (lambda: policy.forward_backward(sampled[:2], [1, np.nan]), r"advantages\[1\] must be finite"),
        (lambda: policy.forward_backward(sampled[:2], [1, None]), "must be finite"),
        (lambda: policy.forward_backward(sampled, loss="dpo"), "'cross_entropy'"),
        (lambda: policy.forward_backward(sampled, loss=lambda inputs: inputs.logprobs.mean()), "each token's loss"),
        (lambda: policy.forward_backward(sampled, average="mean"), "'token' or 'sum'"),
        (lambda: policy.log({"reward": np.ones(2)}), "one number"),
        (lambda: policy.log({"step": 7}), "policy's own"),
        (policy.save, "Call `optim_step`, then `save`"),
        (policy.export, "Call `optim_step`, then `export`"),
    ]:
        with pytest.raises(UserError, match=words):
            misuse()
    found = policy.forward_backward([given], 0.1, loss="cross_entropy", average="sum")
    norm = policy.optim_step()["grad_norm"]
    with pytest.raises(UserError, match="no gradient"):
        policy.optim_step()
    assert policy.step == 1

    model = load_torch(zoo())
    cross_entropy = -0.1 * torch_logprobs(model, given, 0.7).sum()
    terms = [-torch.tensor(a) * torch_logprobs(model, e, 0.7) for a, e in zip(advantages, sampled, strict=True)]
    expected = torch_gradient(model, torch.cat(terms).mean() + cross_entropy)
    assert distance(gradient_between(zoo(), policy.export()), expected) < 1e-4
    assert found["loss"] == pytest.approx(cross_entropy.item(), rel=1e-4)
    assert norm == pytest.approx(np.sqrt(sum(np.square(each).sum() for each in expected.values())), rel=1e-3)
    episodes = [given, *policy.sample(PROMPTS[:1], stop="a")]
    assert len(episodes[1].prompt_ids + episodes[1].completion_ids) == 64 or episodes[1].finished
    for initial, theirs in ((True, model), (False, load_torch(tmp_path / "export"))):
        for logprobs, episode in zip(policy.logprobs(episodes, initial=initial), episodes, strict=True):
            np.testing.assert_allclose(logprobs, torch_logprobs(theirs, episode, 0.7).detach(), atol=2e-4)
    np.testing.assert_allclose(episodes[1].logprobs, logprobs, atol=2e-4)  # The sampler has the new weights.


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"lora": config.LoRA(4), "mesh": config.Mesh(2, fsdp=2, tensor=2)}, marks=EXHAUSTIVE)]
)
def test_a_second_start_goes_on_exactly_and_the_folder_is_any_runs(zoo, tmp_path, log_lines, options):
    unbroken = open_policy(zoo(), tmp_path / "unbroken", **options)
    train(unbroken, 4)
    lines = jaxrlhf.read_metrics(tmp_path / "unbroken")
    assert [line["perf/compilations"] for line in lines[1:]] == [0, 0, 0] and all(x["gap"] < 1e-4 for x in lines)

    first = open_policy(zoo(), tmp_path / "run", **options)
    train(first, 1)
    first.forward_backward(first.sample(PROMPTS, max_new_tokens=3))
    first.log(first.optim_step())  # It is never saved.
    with pytest.raises(UserError, match="seed was 0 and is 1"):
        open_policy(zoo(), tmp_path / "run", seed=1, **options)
    assert first.step == 2
    arrays = len(jax.live_arrays())
    second = open_policy(zoo(), tmp_path / "run", **options)
    assert second.step == 1 and len(jax.live_arrays()) <= arrays and "Step 2 was not saved" in " ".join(log_lines)
    with pytest.raises(UserError, match="closed"):
        first.save()
    train(second, 4)
    assert untimed(jaxrlhf.read_metrics(tmp_path / "run")) == untimed(lines)

    exports = [unbroken.export(), second.export(), export(tmp_path / "run", tmp_path / "out")]
    whole, resumed, later = [(folder / "model.safetensors").read_bytes() for folder in exports]
    assert whole == resumed
    if options:  # The command merges adapters on one device. That may change the last bit of a weight below 1.
        torch.testing.assert_close(safetensors.torch.load(later), safetensors.torch.load(whole), rtol=0, atol=2**-24)
    else:
        assert later == whole
    assert "up to step 4" in (exports[1] / "README.md").read_text()
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["3", "4"]
    page = report(tmp_path / "run").read_text()
    assert "Policy" in page and "Reward" in page and "shown" in page

    with pytest.raises(UserError, match=r"policy.log\(metrics, episodes\)"):
        saved_episodes(tmp_path / "run")
    for episode, reward in ((second.encode(CHAT), np.float32(0.5)), (second.encode(CHAT), 2)):
        episode.reward = reward
        episode.extra["tests"] = np.arange(2)
        second.log({}, [episode])
    kept = saved_episodes(tmp_path / "run", step=4)
    assert [(line["reward"], line["extra"]) for line in kept] == [(0.5, {"tests": [0, 1]}), (2, {"tests": [0, 1]})]
    assert "reward 0.500" in report(tmp_path / "run").read_text()
    assert status(tmp_path / "run")["state"] == "running"
    second.close()
    assert clean(tmp_path / "run") == [str(tmp_path / "run/checkpoints/3")]
    assert status(tmp_path / "run").items() >= {"state": "finished", "step": 4, "steps": None}.items()


@pytest.mark.slow
def test_a_base_model_keeps_its_strings_plain_and_exports_the_template_that_it_gets(zoo, tmp_path):
    base = zoo(tokenizer={"template": None})
    policy = open_policy(base, tmp_path / "run")
    row = {"prompt": "red", "completion": " cat"}
    before = policy.encode(row)
    policy.forward_backward([before, policy.encode(CHAT)], loss="cross_entropy")
    policy.optim_step()
    assert policy.encode(row) == before
    policy.save()
    policy = open_policy(base, tmp_path / "run")
    for folder in (export(tmp_path / "run", tmp_path / "out"), policy.export()):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert "User: red" in tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert tokenizer.decode(before.prompt_ids, skip_special_tokens=True) == "red"


@pytest.mark.slow
def test_a_failure_or_a_ctrl_c_leaves_the_policy_usable(zoo, tmp_path, monkeypatch):
    def interrupted(*arguments, advance=JaxEngine.advance, **options):
        advance(*arguments, **options)
        raise KeyboardInterrupt

    class Broken:
        def step(self, message):
            raise ConnectionError("the game is down")

    policy = open_policy(zoo(), tmp_path)
    with pytest.raises(RunError, match=r"every episode.*the game is down"):
        policy.sample(PROMPTS, max_new_tokens=2, environment=Broken)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JaxEngine, "advance", interrupted)
        policy.sample(PROMPTS, 4, max_new_tokens=40)
    episodes = policy.sample(PROMPTS[:1], 2, max_new_tokens=2, environment=Echo)
    assert all(len(episode.turn_lengths) == 3 and episode.reward == sum(episode.turn_rewards) for episode in episodes)
    with pytest.raises(RunError, match="not finite"):
        policy.forward_backward(episodes, 7, loss=not_finite)
    policy.forward_backward(episodes, 1, loss=not_finite)
    assert policy.optim_step()["grad_norm"] > 0
    before = np.concatenate(policy.logprobs(episodes))
    for expectation in (contextlib.nullcontext(), contextlib.nullcontext(), pytest.raises(RunError, match="3 steps")):
        policy.forward_backward(episodes, -1e30, average="sum")
        with expectation:
            assert policy.optim_step()["skipped_updates"] == 1
    np.testing.assert_array_equal(np.concatenate(policy.logprobs(episodes)), before)


@pytest.mark.slow
def test_a_start_is_refused_where_a_stages_would_be(zoo, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="which a run would replace"):
        open_policy(zoo(), tmp_path)
    for options, words in [
        ({"optimizer": config.Optimizer(schedule="cosine")}, "decay_steps"),
        ({"max_tokens": 300}, "only 256 positions"),
        ({"temperature": 0}, "above 0"),
        ({"engine": config.VLLM(), "temperature": 3}, "vLLM samples at"),
    ]:
        with pytest.raises(UserError, match=words):
            open_policy(zoo(), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
    open_policy(zoo(), tmp_path / "run")  # Nothing refers to it, so the next one frees its folder.
    open_policy(zoo(), tmp_path / "other")
    with RunFolder(str(tmp_path / "run")).locked(), pytest.raises(UserError, match="Another process"):
        open_policy(zoo(), tmp_path / "run")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_train_as_one_does_and_end_well_without_close(zoo, tmp_path):
    line = [sys.executable, "-m", "tests.own_loop.loop", zoo(), str(tmp_path / "run"), free_address()]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, "cwd": Path(__file__).parents[2], "text": True}
    with contextlib.ExitStack() as stack:
        hosts = [subprocess.Popen([*line, host], stderr=subprocess.PIPE, **options) for host in "01"]
        for host in hosts:
            stack.callback(host.kill)
        messages = [host.communicate(timeout=400)[1] for host in hosts]
    assert all(text.rstrip().endswith("so seed your random numbers alike.") for text in messages), messages
    assert (tmp_path / "run/report.html").exists()

    alone = open_policy(zoo(), tmp_path / "alone")
    train(alone, 3)
    found, expected = (untimed(jaxrlhf.read_metrics(tmp_path / name)) for name in ("run", "alone"))
    assert found == [pytest.approx(line, rel=2e-3, abs=2e-5) for line in expected]
    assert distance(gradient_between(zoo(), tmp_path / "run/export"), gradient_between(zoo(), alone.export())) < 1e-3

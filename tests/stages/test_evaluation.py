"""Held-out figures, worked out again from the saved samples."""

import itertools
import json
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch

from jaxrlhf import Step, UserError, config
from jaxrlhf.data.labels import labels_of
from jaxrlhf.evaluate import evaluate
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.agents.helpers import TEMPLATE
from tests.commands import run_here
from tests.harness import odd_share, offline_config, online_config, pair_rows, phrases, write_config
from tests.stages.plain_torch import policy_of
from tests.tiny import VOCAB, load_torch, read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def parts(completion_ids):
    return [
        {"odd": share, "short": len(ids) < 3}
        for share, ids in zip(odd_share(completion_ids), completion_ids, strict=True)
    ]


def test_several_samples_of_two_sources_at_another_temperature(zoo, tmp_path):
    held_out = [
        config.Source([{"text": text, "level": 1} for text in phrases(5, seed=8)], label="easy"),
        config.Source(
            write_jsonl(tmp_path / "hard.jsonl", [{"prompt": text} for text in phrases(4, seed=9)]),
            system_prompt="good",
            reward_prompt="bad",
        ),
    ]
    options = {"eval_samples": 5, "eval_temperature": 0.5, "pass_reward": "parts/odd", "pass_threshold": 0.6}
    settings = online_config(
        config.GRPO, zoo, tmp_path, rewards=parts, eval_data=held_out, rollout={"temperature": 1.3}, **options
    )
    metrics = evaluate(settings, model=zoo(seed=2), out=tmp_path / "samples.jsonl")
    lines = read_jsonl(tmp_path / "samples.jsonl")
    assert not (tmp_path / "run").exists()
    assert [(line["source"], line["columns"]) for line in lines] == [("easy", {"level": 1})] * 25 + [("hard", {})] * 20
    assert [turn["content"] for turn in lines[-1]["messages"]] == ["good", lines[-1]["prompt"], lines[-1]["completion"]]

    measured, reference = load_torch(zoo(seed=2)), load_torch(zoo())
    with torch.no_grad():
        for line in lines:
            ids = line["prompt_ids"], line["completion_ids"]
            np.testing.assert_allclose(line["logprobs"], policy_of(measured, *ids, 0.5)[0], atol=1e-4)
            line["kl"] = (policy_of(measured, *ids, 1.3)[0] - policy_of(reference, *ids, 1.3)[0]).sum().item()

    def passes(group, k):
        draws = itertools.combinations([line["rewards"]["parts/odd"] >= 0.6 for line in group], k)
        return statistics.mean(map(any, draws))

    figures = {
        name: lambda group, name=name: statistics.mean(line[name] for line in group) for name in ("reward", "kl")
    }
    figures["reward/parts/short"] = lambda group: statistics.mean(line["rewards"]["parts/short"] for line in group)
    figures |= {f"pass@{k}": lambda group, k=k: passes(group, k) for k in (1, 2, 4, 5)}
    groups = [lines[start : start + 5] for start in range(0, 45, 5)]
    for prefix, own in (("eval/", groups), ("eval/easy/", groups[:5]), ("eval/hard/", groups[5:])):
        assert metrics[f"{prefix}count"] == len(own)
        for name, figure in figures.items():
            values = [float(figure(group)) for group in own]
            expected = statistics.mean(values), statistics.stdev(values) / len(own) ** 0.5
            assert (metrics[prefix + name], metrics[f"{prefix}{name}_stderr"]) == pytest.approx(expected, abs=1e-4)
    assert 0 < metrics["eval/pass@1"] < metrics["eval/pass@2"] < metrics["eval/pass@5"]


class Puzzle:
    def reset(self, kind):
        if kind == "broken":
            raise ConnectionError("The backend is down.")
        self.reward = float(kind == "easy")

    def step(self, message):
        return Step(None, self.reward, done=True)


def test_an_episode_that_fails_has_not_passed_and_is_counted(zoo, tmp_path, log_lines):
    kinds = ("easy", "easy", "hard", "broken", "broken")
    rows = [{"prompt": text, "kind": kind} for text, kind in zip(phrases(5, seed=8), kinds, strict=True)]
    rollout = {"environment": Puzzle, "max_turns": 1, "stop_token_ids": list(range(VOCAB))}
    options = {"rewards": [], "eval_data": rows, "eval_samples": 2, "kl": config.KL(0), "rollout": rollout}
    actor = zoo(tokenizer={"template": TEMPLATE})
    metrics = evaluate(online_config(config.GRPO, zoo, tmp_path, actor=actor, data=[{"prompt": "cat"}], **options))
    names = ("pass@1", "pass@2", "failed", "unscored", "reward", "count")
    assert [metrics[f"eval/{name}"] for name in names] == pytest.approx([2 / 5, 2 / 5, 2 / 5, 0, 2 / 3, 5])
    assert any("4 of the 10 episodes" in line and "backend is down" in line for line in log_lines)


def test_the_command_gives_each_source_of_an_offline_stage(zoo, tmp_path, capsys):
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", pair_rows(3, seed)) for seed, name in enumerate("ab", 4)]
    settings = offline_config(config.SFT, zoo, tmp_path, eval_data=sources)
    assert run_here("evaluate", "--config", write_config(tmp_path / "c.py", settings)) == 0
    both, alone = json.loads(capsys.readouterr().out), evaluate(replace(settings, eval_data=sources[1]))
    assert alone == {"eval/loss": pytest.approx(both["eval/b/loss"], rel=1e-5), "eval/count": 3}
    assert (
        min(both["eval/a/loss"], both["eval/b/loss"])
        < both["eval/loss"]
        < max(both["eval/a/loss"], both["eval/b/loss"])
    )
    with pytest.raises(UserError, match="has no held-out data"):
        evaluate(replace(settings, eval_data=[]))


def test_an_online_stage_holds_out_a_fraction_and_counts_epochs(zoo, tmp_path, log_lines):
    settings = online_config(config.GRPO, zoo, tmp_path, eval_fraction=0.3, epochs=2, steps=None)
    stage = make_trainer(settings, Context.on_devices())
    trained, held = ({prompt.content for prompt in part} for [part] in (stage.data.train, stage.data.held_out))
    assert (len(trained), len(held), len(trained | held), stage.steps) == (7, 3, 10, 5)
    assert make_trainer(replace(settings, steps=100), Context.on_devices()).steps == 100
    assert any("`epochs` is not used" in line for line in log_lines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_greedy": True, "eval_samples": 2}, "needs a temperature above 0"),
        ({"eval_greedy": True, "eval_temperature": 0.5}, "cannot go with"),
        ({"pass_reward": "odd_shar"}, "Did you mean 'odd_share'"),
        ({"eval_fraction": 0.9, "data": [[{"text": "cat"}], [{"text": "dog"}]]}, "leaves data.* no prompt"),
    ],
)
def test_settings_that_cannot_be_met(zoo, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        make_trainer(online_config(config.GRPO, zoo, tmp_path, **options), Context.on_devices())


def test_sources_get_short_names_that_tell_them_apart():
    paths = ["gsm8k/test.jsonl", "math/test.jsonl.gz", "runs/v1.5.csv", "logs/*.json", "reward.txt", [{"a": 1}]]
    assert labels_of(list(map(config.Source, paths))) == ["gsm8k_test", "math_test", "v1.5", "logs", "reward_2", "data"]
    hub = [config.Source("cais/mmlu", name=name) for name in ("law", "art")] + [
        config.Source("x", label="mmlu_art")
    ] * 2
    assert labels_of(hub) == ["mmlu_law", "mmlu_art_2", "mmlu_art", "mmlu_art"]

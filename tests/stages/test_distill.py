"""On-policy distillation against plain PyTorch."""

import json
import re

import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.harness import online_config, start
from tests.marks import exhaustive
from tests.stages.following import check_options, run_plain
from tests.stages.helpers import some_unscored
from tests.stages.plain_torch import PlainOnline
from tests.tiny import END, VOCAB, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [config.Mesh(fsdp=2, tensor=2), *exhaustive(config.Mesh(sequence=4))])
def test_a_teacher_of_another_family_with_capped_logits_and_spare_rows(zoo, tmp_path, mesh):
    teacher = zoo("gemma2", seed=4, vocab_size=VOCAB + 13, hidden_size=48)
    layout = {"microbatch_tokens": 16, "mesh": mesh}
    base = online_config(config.Distill, zoo, tmp_path, teacher=teacher, rewards=[], **layout)
    settings, _, steps = check_options(base, {"teacher_weight": 0.4, "rollout.temperature": 0.8})
    outcome = steps[0][0]
    expected = torch.cat([PlainOnline(settings).teacher_kl(line) for line in outcome.samples]).mean().item()
    assert outcome.metrics["teacher/kl"] == pytest.approx(expected, rel=1e-4)
    assert outcome.metrics["actor/loss"] == pytest.approx(0.4 * expected, rel=1e-4)
    assert not [name for name in outcome.metrics if name.startswith(("reward/", "kl/", "groups/"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive("deepseek_v3", "glm4_moe_lite", "qwen3_next", "gemma4_moe", "qwen4_moe"))
def test_a_mixture_teaches_what_it_would_in_transformers(zoo, tmp_path, name):
    settings = online_config(config.Distill, zoo, tmp_path, teacher=zoo(name), rewards=[])
    outcome = start(settings)[0].step(1)
    expected = torch.cat([PlainOnline(settings).teacher_kl(line) for line in outcome.samples]).mean().item()
    assert outcome.metrics["teacher/kl"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_rewards_are_mixed_in_and_the_held_out_kl_is_per_token(zoo, tmp_path):
    base = online_config(
        config.Distill, zoo, tmp_path, teacher=zoo("gpt2"), rewards=some_unscored, steps=1, eval_fraction=0.4
    )
    settings, _, steps = check_options(base, {"teacher_weight": 0.4, "advantage": "grpo"})
    assert steps[0][0].metrics["actor/loss"] == pytest.approx(run_plain(settings, steps).actor.losses[0], abs=1e-4)
    outcome, plain = start(settings)[0].evaluate(0), PlainOnline(settings)
    each = [plain.teacher_kl(line).detach().numpy() for line in outcome.samples]
    assert outcome.metrics["teacher/kl"] == pytest.approx(np.concatenate(each).mean(), rel=1e-4)
    draws = np.random.default_rng(0).integers(len(each), size=(2000, len(each)))
    bootstrap = np.std([np.concatenate([each[index] for index in draw]).mean() for draw in draws])
    assert outcome.metrics["teacher/kl_stderr"] == pytest.approx(bootstrap, rel=0.5)


def test_tokens_x_vocabulary_never_exists_whole(zoo, tmp_path):
    sizes = {"prompts_per_step": 64, "max_new_tokens": 100}
    models = {"actor": zoo(vocab_size=1009), "teacher": zoo("gpt2", vocab_size=1009)}
    settings = online_config(config.Distill, zoo, tmp_path, rollout=sizes, **models)
    stage = make_trainer(settings, context := Context.on_devices(None, 2048))
    [program] = [program for program in stage.programs if program.name == "actor gradient"]
    shapes = re.findall(r"tensor<([0-9x]+)x1009x", program.trace().lower().as_text())
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) == context.platform.logit_chunk
    assert stage.shape.tokens > 2 * context.platform.logit_chunk


def test_a_teacher_with_another_vocabulary_is_refused(zoo, tmp_path):
    other = zoo(tokenizer={"words": ("une", "autre", "langue", "entièrement", "différente", "vraiment", "toujours")})
    with pytest.raises(UserError, match=r"The teacher .* same vocabulary"):
        make_trainer(online_config(config.Distill, zoo, tmp_path, teacher=other), Context.on_devices())


@pytest.mark.slow
def test_the_teachers_stop_tokens_end_the_students_turn_and_are_exported(zoo, tmp_path):
    theirs = list(range(100, 200))
    options = {"teacher": zoo(eos_token_id=theirs), "rewards": [], "rollout": {"stop_token_ids": None}, "steps": 1}
    export = jaxrlhf.run(online_config(config.Distill, zoo, tmp_path, **options))
    assert json.loads((export / "generation_config.json").read_text())["eos_token_id"] == [END, *theirs]
    lines = read_jsonl(tmp_path / "run/rollouts/step_000001.jsonl")
    assert any(line["completion_ids"][-1] in theirs and line["finished"] for line in lines)
    assert not any(token in theirs for line in lines for token in line["completion_ids"][:-1])

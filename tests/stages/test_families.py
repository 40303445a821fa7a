"""Today's families in whole runs: every role, LoRA, and what an export keeps."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.data.layouts import parse_row
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.runtime.context import Context
from tests.harness import OPTIMIZER, load, offline_config, online_config, our_logits, pair_rows, start, torch_logits
from tests.marks import exhaustive, tiered
from tests.models.comparisons import SEQUENCES, rewritten, tensors_of
from tests.tiny import load_torch

pytestmark = [pytest.mark.usefixtures("few_devices"), pytest.mark.filterwarnings("ignore::UserWarning")]
IDS = SEQUENCES[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        *exhaustive(("wrapped_qwen3_5_moe", None), ("wrapped_gemma4", None), ("glm4_moe", None), ("gpt_neox", None)),
        *exhaustive(("deepseek_v3", None), ("glm4_moe_lite", "nf4"), ("qwen3_next", None)),
        *exhaustive(("gemma4_moe", None), ("qwen4_moe", "nf4")),
        ("gpt_oss", "int8"),
    ],
)
def test_ppo_with_lora_gives_an_adapter_and_a_merged_model_that_agree(zoo, tmp_path, name, quantize):
    options = {"lora": config.LoRA(2), "quantize": quantize, "optimizer": config.Optimizer(2e-2)}
    actor, critic = config.Model(zoo(name), **options), config.Critic(**options)
    merged = load_torch(jaxrlhf.run(online_config(config.PPO, zoo, tmp_path, actor=actor, critic=critic)))
    first, second = jaxrlhf.read_metrics(tmp_path / "run")
    assert abs(first["kl/mean"]) < 1e-4 < abs(second["kl/mean"]) and second["sampler/logprob_gap_max"] < 1e-4
    export_checkpoint(tmp_path / "run", tmp_path / "adapter", as_adapter=True)
    expected = torch_logits(merged, IDS)
    assert np.abs(expected - torch_logits(load_torch(zoo(name)), IDS)).max() > 0.01
    np.testing.assert_allclose(
        our_logits(load(tmp_path / "adapter", quantize=quantize)[0], [IDS])[0], expected, atol=1e-4
    )
    if not quantize:
        adapted = peft.PeftModel.from_pretrained(load_torch(zoo(name)), tmp_path / "adapter").eval()
        np.testing.assert_allclose(torch_logits(adapted, IDS), expected, atol=1e-4)
    export_checkpoint(tmp_path / "run", tmp_path / "critic", role="critic")
    assert load(tmp_path / "critic", "linear")[0].weights["head.score.weight"].any()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [config.DPO, *exhaustive(config.SFT, config.KTO, config.RewardTraining)])
def test_a_hybrid_mixture_learns_in_each_offline_stage(zoo, tmp_path, stage):
    model = config.Model(zoo("qwen3_5_moe"), optimizer=config.Optimizer(3e-3))
    jaxrlhf.run(offline_config(stage, zoo, tmp_path, model=model, rows=pair_rows(4), steps=8, batch_size=8))
    lines = jaxrlhf.read_metrics(tmp_path / "run")
    assert lines[-1]["loss"] < 0.9 * lines[0]["loss"]


@pytest.mark.slow
def test_a_wrappers_export_keeps_its_other_tensors_and_its_processor(zoo, tmp_path):
    tensors = {
        name: x if "language" in name else x.bfloat16() for name, x in tensors_of(zoo("wrapped_qwen3_5")).items()
    }
    base = rewritten(zoo("wrapped_qwen3_5"), tmp_path / "base", tensors | {"mtp.scale": torch.ones(())})
    (tmp_path / "base/preprocessor_config.json").write_text('{"patch_size": 16}')
    out = jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=config.Model(base, optimizer=OPTIMIZER), steps=1))
    others = {name: x for name, x in tensors_of(base).items() if not name.startswith(("model.language", "lm_head"))}
    assert len(others) > 10
    torch.testing.assert_close({name: tensors_of(out)[name] for name in others}, others, atol=0, rtol=0)
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"patch_size": 16}
    assert type(load_torch(out)).__name__ == json.loads((out / "config.json").read_text())["architectures"][0]

    shutil.move(base, tmp_path / "moved")
    with pytest.raises(UserError, match="--base"):
        export_checkpoint(tmp_path / "run", tmp_path / "again")
    export_checkpoint(tmp_path / "run", tmp_path / "again", base_path=str(tmp_path / "moved"))
    torch.testing.assert_close(tensors_of(tmp_path / "again"), tensors_of(out), atol=0, rtol=0)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "What is it?"}]}]},
        {"prompt": "What is it?", "images": ["cat.JPG"]},
        {"prompt": "What is it?", "image": {"bytes": b"...", "path": None}},
    ],
)
def test_rows_with_images_are_refused_by_name(row):
    with pytest.raises(BadRow, match="has image content"):
        parse_row(row)
    for harmless in (None, [], 0, {}, "python:3.12-slim"):
        assert parse_row({"prompt": "Hello", "image": harmless}).prompt


@pytest.mark.parametrize("name", tiered(["deberta", "bert", "roberta", "modernbert_mean"], ["deberta"]))
def test_an_encoder_trains_as_a_reward_model_with_pytorchs_gradient(zoo, tmp_path, name):
    model = config.Model(zoo(name, "score"), optimizer=OPTIMIZER)
    stage, gradients = start(offline_config(config.RewardTraining, zoo, tmp_path, model=model))
    stage.step(1)
    theirs, pairs = load_torch(model.path, "score"), stage._epochs.batch(0)
    for pair in pairs:
        chosen, rejected = (theirs(torch.tensor([x.ids.tolist()])).logits for x in (pair.chosen, pair.rejected))
        (-torch.nn.functional.logsigmoid(chosen - rejected).sum() / len(pairs)).backward()
    for tensor, parameter in theirs.named_parameters():
        np.testing.assert_allclose(gradients["actor"][0][tensor], parameter.grad, atol=2e-5, err_msg=tensor)


@pytest.mark.parametrize(
    ("name", "lora"),
    [("xlm-roberta", None), *(pytest.param(x, config.LoRA(2), marks=pytest.mark.slow) for x in ("bert", "modernbert"))],
)
def test_a_masked_language_model_becomes_a_judge_that_transformers_loads(zoo, tmp_path, name, lora):
    model, rows = config.Model(zoo(name, "masked"), lora=lora, optimizer=config.Optimizer(3e-3)), pair_rows(4)
    out = jaxrlhf.run(offline_config(config.RewardTraining, zoo, tmp_path, model=model, rows=rows, steps=12))
    assert jaxrlhf.read_metrics(tmp_path / "run")[-1]["accuracy"] == 1
    chats = [[{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["chosen"]}] for x in rows]
    ids = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chats)["input_ids"]
    expected = [torch_logits(load_torch(out, "score"), own)[0] for own in ids]
    if lora:
        export_checkpoint(tmp_path / "run", out := tmp_path / "adapter", as_adapter=True)
        adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=1).eval()
        np.testing.assert_allclose([torch_logits(adapted, own)[0] for own in ids], expected, atol=1e-4)
        return
    export_checkpoint(tmp_path / "run", tmp_path / "again")
    torch.testing.assert_close(tensors_of(tmp_path / "again"), tensors_of(out))
    scorer = ClassifierScorer("test", config.RewardModel(out), Context.on_devices(None, 64), 64)
    scorer.model.load()
    np.testing.assert_allclose(scorer.score_items(chats), expected, atol=1e-4)

"""Adapters that hold whole modules beside their low-rank factors, against PEFT."""

import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.commands.export import export_checkpoint
from tests.harness import OPTIMIZER, load, offline_config, online_config, our_logits, start, torch_logits
from tests.stages.helpers import IDS
from tests.tiny import END, PAD, edited_copy, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


def adapter_with(base, out, saved, **options):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, modules_to_save=saved, **options)
    model = peft.get_peft_model(load_torch(base), lora)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * ("modules_to_save" in name))
    model.save_pretrained(out)
    return out


def by_peft(base, adapter):
    return torch_logits(peft.PeftModel.from_pretrained(load_torch(base), adapter).eval(), IDS)


def trained_and_exported(zoo, folder, model):
    """The merged export's logits, and the folder of the exported adapter."""
    merged = jaxrlhf.run(offline_config(config.SFT, zoo, folder, model=model, steps=1))
    export_checkpoint(folder / "run", folder / "out", as_adapter=True)
    return torch_logits(load_torch(merged), IDS), folder / "out"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "saved", "options"),
    [
        (True, ["embed_tokens"], {}),
        (True, ["lm_head"], {}),
        (True, ["embed_tokens", "lm_head"], {}),
        (True, ["embed_tokens"], {"ensure_weight_tying": True}),
        (False, ["lm_head", "input_layernorm"], {}),
    ],
)
def test_saved_modules_are_read_as_peft_reads_them_and_exported_again(zoo, tmp_path, tied, saved, options):
    base = zoo(tie_word_embeddings=tied)
    adapter = adapter_with(base, tmp_path / "adapter", saved, **options)
    np.testing.assert_allclose(our_logits(load(adapter)[0], [IDS])[0], by_peft(base, adapter), atol=1e-4)
    merged, out = trained_and_exported(zoo, tmp_path, config.Model(adapter, optimizer=config.Optimizer(1e-4)))
    np.testing.assert_allclose(by_peft(base, out), merged, atol=1e-4)
    assert 1e-4 < np.abs(merged - by_peft(base, adapter)).max() < 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [True, False])
def test_train_embeddings(zoo, tmp_path, tied):
    base = zoo(tie_word_embeddings=tied)
    model = config.Model(base, optimizer=OPTIMIZER, lora=config.LoRA(2, train_embeddings=True))
    merged, out = trained_and_exported(zoo, tmp_path, model)
    before, after = load_torch(base), load_torch(tmp_path / "run/export")
    for part in ("get_input_embeddings", "get_output_embeddings"):
        assert (getattr(before, part)().weight[END] - getattr(after, part)().weight[END]).abs().max() > 1e-4
    np.testing.assert_allclose(by_peft(base, out), merged, atol=1e-4)
    np.testing.assert_allclose(our_logits(load(out)[0], [IDS])[0], merged, atol=1e-4)


def test_an_adapter_that_names_a_base_that_will_not_do_takes_another(zoo, tmp_path):
    adapter, moved = adapter_with(zoo(), tmp_path / "adapter", None), edited_copy(zoo(), tmp_path / "moved")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    quantised = edited_copy(zoo(), tmp_path / "4bit", quantization_config={"load_in_4bit": True})
    for named, words in ((quantised, "stored quantised"), ("/trainers/own/disk", "base cannot be loaded")):
        (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": named}))
        with pytest.raises(UserError, match=f"{words}.*`base`"):
            load(adapter)
    with pytest.raises(UserError, match="`base` is for adapters"):
        load(zoo(), base=moved)
    merged, out = trained_and_exported(zoo, tmp_path, config.Model(adapter, base=moved))
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == moved
    shutil.rmtree(moved)
    export_checkpoint(tmp_path / "run", tmp_path / "again", base_path=zoo())
    np.testing.assert_array_equal(torch_logits(load_torch(tmp_path / "again"), IDS), merged)


def test_lora_is_refused_where_it_would_have_to_learn_an_untrained_end_token(zoo, tmp_path):
    file = f"{edited_copy(zoo(), tmp_path / 'base')}/model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["lm_head.weight"][END] = tensors["lm_head.weight"][PAD] * 1.01
    safetensors.numpy.save_file(tensors, file)
    base = config.Model(tmp_path / "base", lora=config.LoRA(2))

    def sft(model, **options):
        return offline_config(config.SFT, zoo, tmp_path, model=model, **options)

    def grpo(stop_ids):
        return online_config(config.GRPO, zoo, tmp_path, actor=base, rollout={"stop_token_ids": stop_ids})

    with pytest.raises(UserError, match=r"<\|end\|>.* set model.lora.train_embeddings=True"):
        jaxrlhf.run(sft(base))
    with pytest.raises(UserError, match=r"set actor\.lora\.train_embeddings=True"):
        start(grpo(None))[0].require_able_to_stop()
    for able in (
        sft(replace(base, lora=config.LoRA(2, train_embeddings=True))),
        sft(replace(base, lora=config.LoRA(2, train_embeddings=False))),
        sft(replace(base, path=zoo())),
        grpo([END, 40]),
    ):
        start(able)[0].require_able_to_stop()

"""LoRA on routed experts, against PEFT."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.hf.export import HubTensors, write_adapter
from jaxrlhf.kernels.grouped import plain
from tests.harness import OPTIMIZER, by_hub_name, distance, load, offline_config, our_logits, torch_logits, write_export
from tests.marks import EXHAUSTIVE
from tests.models.comparisons import SEQUENCES, branching_pairs, check_greedy_decoding, gradients_of, tensors_of
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch

pytestmark = [pytest.mark.usefixtures("few_devices"), pytest.mark.filterwarnings("ignore::UserWarning")]
IDS = SEQUENCES[0]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def made_by_peft(base, out, parameters=BOTH):
    torch.manual_seed(0)
    targets = {"target_modules": ["v_proj"], "target_parameters": parameters}
    model = peft.get_peft_model(
        load_torch(base), peft.LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **targets)
    )
    model.save_pretrained(out)
    return model


@pytest.fixture
def nan_in_unused_tiles(monkeypatch):
    """As an accelerator's kernel may leave them."""

    def spoilt(product):
        def run(tiling, rows, stack, sizes):
            is_used = jnp.arange(len(rows))[:, None] < sizes.sum()
            return jnp.where(is_used, product(tiling, rows, stack, sizes), jnp.nan)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(plain, name, spoilt(getattr(plain, name)))


@pytest.mark.usefixtures("nan_in_unused_tiles")
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("mixtral", None),
        pytest.param("gpt_oss", config.Mesh(fsdp=2, expert=2, tensor=2), marks=pytest.mark.slow),
    ],
)
def test_pefts_adapter_has_pefts_gradient_samples_and_merged_weights(zoo, tmp_path, name, mesh):
    theirs, pairs = made_by_peft(zoo(name), tmp_path / "adapter"), branching_pairs()[-5:]
    model, context = load(tmp_path / "adapter", mesh=mesh, trained=True)
    (-sum(policy_of(theirs, *pair)[0].sum() for pair in pairs)).backward()
    ours = by_hub_name(model, gradients_of(model, context, pairs, 32)[0])
    for tensor, parameter in theirs.named_parameters():
        if parameter.requires_grad:
            found = ours.pop(tensor.removeprefix("base_model.model.").replace(".default", ""))
            assert distance({tensor: found}, {tensor: parameter.grad.numpy()}) < 1e-4
    assert not ours
    check_greedy_decoding(model, context, theirs, SEQUENCES[1:], 3)
    merged = load_torch(write_export(model, tmp_path / "merged"))
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict())


MIXTURES = ["granitemoe", "mixtral", "qwen3_moe_mixed", "glm4_moe", "gpt_oss", "wrapped_qwen3_5_moe"]
MIXTURES += ["gemma4_moe", "qwen4_moe", "deepseek_v3", "qwen3_next"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(pytest.param(name, {}, marks=EXHAUSTIVE) for name in MIXTURES),
        pytest.param("granitemoe", {"quantize": "nf4", "lora": config.LoRA(2, targets=[])}, marks=pytest.mark.slow),
    ],
)
def test_new_adapters_cover_the_experts_and_load_in_peft(zoo, tmp_path, name, options):
    model, _ = load(zoo(name), trained=True, **{"lora": config.LoRA(2)} | options)
    base = load_torch(write_export(model, tmp_path / "base"))  # Expanded, if it is quantised.
    before, random = {key: x.clone() for key, x in base.state_dict().items()}, np.random.default_rng(0)
    for key, shape in model.network.trainable.items():
        model.weights[key] += random.normal(0, 0.03, shape.shape).astype(np.float32)
    write_adapter(tmp_path, HubTensors(model.folder, model.network, "float32"), model.weights)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path).eval()
    np.testing.assert_allclose(our_logits(model, [IDS])[0], torch_logits(theirs, IDS), atol=1e-4)
    after = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close(load_torch(write_export(model, tmp_path / "merged")).state_dict(), after)
    routed = [key for key in after if key.endswith(tuple(BOTH))]
    assert routed and all((after[key] != before[key]).flatten(1).any(1).all() for key in routed)


def test_a_stored_adapter_keeps_its_targets_and_one_on_other_parameters_is_refused(zoo, tmp_path):
    for folder, parameters in {"none": None, "both": BOTH, "half": BOTH[1:]}.items():
        made_by_peft(zoo("mixtral"), tmp_path / folder, parameters)
    lora = config.LoRA(3, alpha=7, targets=["v_proj"])
    assert not load(tmp_path / "none", trained=True, lora=lora)[0].network.adapters.on_experts
    with pytest.raises(UserError, match="its own rank"):
        load(tmp_path / "both", trained=True, lora=replace(lora, experts=False))
    with pytest.raises(UserError, match="target_parameters"):
        load(tmp_path / "half")


@pytest.mark.slow
def test_a_run_from_before_the_setting_leaves_its_experts_frozen(zoo, tmp_path):
    def run(steps, experts=True, **options):
        model = config.Model(zoo("mixtral"), optimizer=OPTIMIZER, lora=config.LoRA(2, experts=experts))
        return jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=model, steps=steps), **options)

    def changed_in(export):
        before = tensors_of(zoo("mixtral"))
        return {name.split(".")[3] for name, x in tensors_of(export).items() if not torch.equal(x, before[name])}

    run(1, experts=False)
    with pytest.raises(UserError, match=r"model\.lora\.experts was False and is True"):
        run(2, allow_changes=True)
    file = tmp_path / "run/config.json"
    record = json.loads(file.read_text())
    del record["config"]["model"]["lora"]["experts"], record["models"]["actor"]["base"]["lora"]["experts"]
    file.write_text(json.dumps(record))
    export_checkpoint(tmp_path / "run", tmp_path / "old")
    assert changed_in(tmp_path / "old") == {"self_attn"}
    run(2)
    assert changed_in(run(3)) == {"self_attn"}  # From the record that this version wrote.

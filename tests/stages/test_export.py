"""What Transformers and PEFT make of our exports."""

import dataclasses
import importlib.resources
import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import peft
import pytest
import safetensors
import torch
import transformers
from etils import epath

import jaxrlhf
from jaxrlhf import UserError, cli, config
from jaxrlhf import export as export_command
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.hf import export
from jaxrlhf.hf.chat_template import with_template_defaults
from jaxrlhf.hf.description import description_files
from jaxrlhf.hf.folder import open_model
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training import running
from jaxrlhf.training.model_card import write_model_card
from tests.harness import (
    OPTIMIZER,
    distance,
    load,
    offline_config,
    online_config,
    our_logits,
    start,
    torch_logits,
    write_export,
)
from tests.marks import tiered
from tests.stages.helpers import IDS
from tests.stages.plain_torch import PlainOnline, policy_of
from tests.tiny import (
    CHAT_TEMPLATE,
    DECODERS,
    END,
    VOCAB,
    as_internlm2,
    edited_copy,
    load_torch,
    make_tokenizer,
    read_jsonl,
)

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.fixture
def trained(monkeypatch):
    """Runs a config, and gives its export and the model as it stood in memory at the end."""
    models, export_final = [], running.export_final
    monkeypatch.setattr(
        running, "export_final", lambda *arguments: models.append(arguments[1]) or export_final(*arguments)
    )
    return lambda settings: (jaxrlhf.run(settings), models[-1])


# Families that came with Transformers 5 have no older form of RoPE, and OLMo 3's cannot give each layer's theta.
NEWER_ROPE = ("ministral3", "gemma4", "qwen3_5", "qwen4", "olmo3")
OLDER_THETA = {"gpt2": None, "codegen": None, "gpt_neox": "rotary_emb_base"}


@pytest.mark.parametrize("name", tiered(DECODERS, quick=("llama3", "gemma3", "gpt2", "gpt_neox")))
def test_every_family_round_trips_and_its_rope_is_in_the_form_that_all_readers_know(zoo, tmp_path, name):
    for head, ours in (("language", "language"), ("score", "linear"))[: 1 + (name != "codegen")]:
        out = write_export(load(zoo(name, head), ours)[0], tmp_path / head)
        theirs, original = load_torch(str(out), head), load_torch(zoo(name, head), head)
        np.testing.assert_array_equal(torch_logits(theirs, IDS), torch_logits(original, IDS))
        settings = json.loads((out / "config.json").read_text())
        assert settings["architectures"] == [type(original).__name__]
        assert ("rope_parameters" in settings) == name.startswith(NEWER_ROPE)
        theta = None if name.startswith(NEWER_ROPE[:4]) else OLDER_THETA.get(name, "rope_theta")
        assert settings.keys() & {"rope_theta", "rotary_emb_base"} == {theta} - {None}


@pytest.mark.parametrize(("name", "resize"), [("llama", False), ("llama3", False), ("llama", True), ("gpt2", True)])
def test_tied_untied_and_resized_embeddings_after_real_updates(zoo, tmp_path, trained, name, resize):
    base = zoo(name, tokenizer={"pad": "[PAD]"})
    model = config.Model(base, optimizer=OPTIMIZER, resize_embeddings=resize)
    out, ours = trained(offline_config(config.SFT, zoo, tmp_path, model=model, steps=2))
    logits = torch_logits(load_torch(out), IDS)
    assert logits.shape[1] == VOCAB + resize > transformers.AutoTokenizer.from_pretrained(out).pad_token_id
    np.testing.assert_allclose(our_logits(ours, [IDS])[0], logits, atol=1e-4)
    assert np.abs(logits[:, :VOCAB] - torch_logits(load_torch(base), IDS)).max() > 0.1


def test_a_base_model_trained_with_the_plain_template_needs_nothing_but_its_folder(zoo, tmp_path, trained):
    turns = [{"role": "user", "content": "good cat"}, {"role": "assistant", "content": "blue bird sings"}]
    model = config.Model(zoo(tokenizer={"template": None}), optimizer=config.Optimizer(2e-2))
    _, ours = trained(offline_config(config.SFT, zoo, tmp_path, rows=[{"messages": turns}], model=model, steps=30))
    export_checkpoint(tmp_path / "run", out := tmp_path / "half", dtype="bfloat16")
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(out),
        transformers.AutoModelForCausalLM.from_pretrained(out),
    )
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt")
    assert prompt["input_ids"][0].tolist() == ours.folder.tokenizer.encode(
        ours.folder.tokenizer.render(turns[:1], for_reply=True)
    )
    reply = theirs.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :].tolist()
    assert reply[-1] == END and tokenizer.decode(reply[:-1]).strip() == "blue bird sings"
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        assert {file.get_tensor(name).dtype for name in file.keys()} == {theirs.dtype} == {torch.bfloat16}  # noqa: SIM118


@pytest.mark.parametrize(
    ("kind", "name", "targets"),
    [
        (config.SFT, "llama", None),
        (config.DPO, "gpt2", ["c_attn", "mlp.c_proj"]),
        (config.RewardTraining, "qwen3", ["k_proj"]),
    ],
)
def test_lora_in_jax_merged_and_in_peft_agree_and_differ_from_the_base(zoo, tmp_path, trained, kind, name, targets):
    head = "score" if kind is config.RewardTraining else "language"
    model = config.Model(zoo(name), optimizer=config.Optimizer(2e-2), lora=config.LoRA(4, alpha=10, targets=targets))
    out, ours = trained(offline_config(kind, zoo, tmp_path, model=model, steps=3))
    assert len(ours.network.adapters.modules) == len(targets or range(7))
    export_checkpoint(tmp_path / "run", tmp_path / "adapter", as_adapter=True)
    export_checkpoint(tmp_path / "run", tmp_path / "merged")
    merged = torch_logits(load_torch(out, head), IDS)
    np.testing.assert_array_equal(torch_logits(load_torch(tmp_path / "merged", head), IDS), merged)
    auto = peft.AutoPeftModelForSequenceClassification if head == "score" else peft.AutoPeftModelForCausalLM
    theirs = auto.from_pretrained(tmp_path / "adapter", **({"num_labels": 1} if head == "score" else {})).eval()
    np.testing.assert_allclose(torch_logits(theirs, IDS), merged, atol=1e-4)
    with theirs.disable_adapter():
        assert np.abs(torch_logits(theirs, IDS) - merged).max() > 0.01
    if head == "language":
        by_transformers = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
        np.testing.assert_allclose(torch_logits(by_transformers, IDS), merged, atol=1e-4)
        np.testing.assert_allclose(our_logits(ours, [IDS])[0], merged, atol=1e-4)
    else:  # The head is in the adapter too, and comes back with it.
        reloaded = load(str(tmp_path / "adapter"), "linear")[0].weights["head.score.weight"]
        assert reloaded.any() and (reloaded == ours.weights["head.score.weight"]).all()


@pytest.mark.parametrize(("quantize", "least", "most"), [("int8", 1e-3, 0.2), ("nf4", 0.2, 3)])
def test_the_export_of_a_quantised_base_is_the_model_that_was_trained(zoo, tmp_path, trained, quantize, least, most):
    model = config.Model(zoo("gpt2"), optimizer=config.Optimizer(1e-5), lora=config.LoRA(4), quantize=quantize)
    out, ours = trained(offline_config(config.SFT, zoo, tmp_path, model=model, steps=1))
    logits = torch_logits(load_torch(out), IDS)
    np.testing.assert_allclose(our_logits(ours, [IDS])[0], logits, atol=1e-4)
    assert least < np.abs(logits - torch_logits(load_torch(model.path), IDS)).max() < most


def make_peft_adapter(base, out, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        load_torch(base), peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    )
    model.save_pretrained(out)
    return model


@pytest.mark.slow
def test_ppo_from_a_peft_adapter_shares_one_base_and_has_pytorchs_gradient(zoo, tmp_path):
    theirs = make_peft_adapter(zoo(), tmp_path / "adapter", target_modules=["v_proj", "down_proj"], use_rslora=True)
    actor = config.Model(tmp_path / "adapter", optimizer=OPTIMIZER)
    settings = online_config(config.PPO, zoo, tmp_path, actor=actor, critic=config.Critic(optimizer=OPTIMIZER))
    stage, _ = start(settings)
    np.testing.assert_allclose(our_logits(stage.actor.model, [IDS])[0], torch_logits(theirs, IDS), atol=1e-4)
    for name in ("embedding.weight", "layers.mlp.down.weight"):
        assert (
            stage.actor.model.weights[name] is stage.reference.model.weights[name] is stage.critic.model.weights[name]
        )

    stage, gradients = start(settings := online_config(config.GRPO, zoo, tmp_path, actor=actor))
    plain = PlainOnline(dataclasses.replace(settings, actor=config.Model(zoo(), optimizer=OPTIMIZER)))
    plain.actor.model, plain.reference = theirs, theirs
    plain.step(1, stage.step(1).samples, [range(9)])
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): g
        for name, g in plain.actor.gradients[0].items()
    }
    assert distance(gradients["actor"][0], expected) < 1e-4


@pytest.mark.slow
def test_from_a_trained_adapter_kl_starts_at_0_and_the_reference_does_not_move_on_resume(zoo, tmp_path):
    theirs = make_peft_adapter(zoo(), tmp_path / "adapter", target_modules="all-linear")
    settings = online_config(config.GRPO, zoo, tmp_path, actor=config.Model(tmp_path / "adapter", optimizer=OPTIMIZER))
    jaxrlhf.run(settings), jaxrlhf.run(dataclasses.replace(settings, steps=3))
    metrics, samples = (
        read_jsonl(tmp_path / "run/metrics.jsonl"),
        read_jsonl(tmp_path / "run/rollouts/step_000003.jsonl"),
    )

    kl = [sum(s["logprobs"]) - policy_of(theirs, s["prompt_ids"], s["completion_ids"])[0].sum().item() for s in samples]
    assert abs(metrics[0]["kl/mean"]) < 1e-5 and abs(np.mean(kl)) > 0.01
    assert metrics[2]["kl/mean"] == pytest.approx(np.mean(kl), abs=1e-4)


def test_adapters_and_bases_that_would_be_misread_are_refused(zoo, tmp_path):
    make_peft_adapter(zoo(), tmp_path / "dora", target_modules=["v_proj"], use_dora=True)
    make_peft_adapter(zoo(), tmp_path / "plain", target_modules=["v_proj"])
    for path, options, message in (
        (tmp_path / "dora", {}, "use_dora"),
        (tmp_path / "plain", {"lora": config.LoRA(8)}, "its own rank"),
        (zoo(), {"lora": config.LoRA(targets=["qproj"])}, "Did you mean 'q_proj'"),
        (zoo(), {"quantize": "nf4"}, "cannot be trained"),
    ):
        with pytest.raises(UserError, match=message):
            load(path, trained=True, **options)


@pytest.mark.slow
def test_any_checkpoint_and_the_critic_export_without_the_original_model(zoo, tmp_path, trained, monkeypatch):
    base = edited_copy(zoo("gemma3"), tmp_path / "base")
    models = {
        "actor": config.Model(base, optimizer=OPTIMIZER),
        "critic": config.Critic(num_layers=1, optimizer=OPTIMIZER),
    }
    settings = online_config(config.PPO, zoo, tmp_path, checkpoint=config.Checkpoint(1), **models)
    out, ours = trained(dataclasses.replace(settings, steps=1, mesh=config.Mesh(fsdp=2)))
    first = our_logits(ours, [IDS])[0]
    np.testing.assert_allclose(torch_logits(load_torch(out), IDS), first, atol=1e-4)
    assert np.abs(torch_logits(load_torch(jaxrlhf.run(settings)), IDS) - first).max() > 0.01
    shutil.rmtree(base)
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    assert export_checkpoint(tmp_path / "run", tmp_path / "first", step=1) == 1
    assert len(list((tmp_path / "first").glob("*.safetensors"))) > 2
    np.testing.assert_allclose(torch_logits(load_torch(tmp_path / "first"), IDS), first, atol=1e-4)
    assert export_checkpoint(tmp_path / "run", tmp_path / "critic", role="critic") == 2
    critic = load_torch(tmp_path / "critic", "score")
    assert len(critic.model.layers) == 1 and critic.score.weight.any()
    for out, options, message in (
        ("first", {}, "not an empty folder"),
        ("new", {"step": 7}, "It has: 1, 2"),
        ("new", {"step": "best"}, "keep_best"),
        ("new", {"as_adapter": True}, "no adapter"),
    ):
        with pytest.raises(UserError, match=message):
            export_checkpoint(tmp_path / "run", tmp_path / out, **options)


def test_a_lora_export_needs_the_very_base_that_it_was_trained_on(zoo, tmp_path):
    base = edited_copy(zoo(), tmp_path / "base")
    out = jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=config.Model(base, lora=config.LoRA(4)), steps=1))
    shutil.rmtree(base)
    for path, message in ((None, "give --base"), (zoo(seed=2), "not the model")):
        with pytest.raises(UserError, match=message):
            export_checkpoint(tmp_path / "run", tmp_path / "out", base_path=path)
    export_checkpoint(tmp_path / "run", tmp_path / "out", base_path=zoo())
    jax.tree.map(
        np.testing.assert_array_equal, *(torch_logits(load_torch(path), IDS) for path in (out, tmp_path / "out"))
    )


@pytest.mark.slow
def test_an_export_samples_as_its_run_did_and_has_a_card_that_yields_to_an_edited_one(zoo, tmp_path):
    actor = edited_copy(zoo(), tmp_path / "my|base")
    Path(actor, "generation_config.json").write_text(
        json.dumps({"repetition_penalty": 2.0, "top_k": 5, "do_sample": True})
    )
    settings = online_config(config.GRPO, zoo, tmp_path, actor=actor, eval_fraction=0.3, rollout={"temperature": 0.6})
    out = jaxrlhf.run(settings)
    generation = load_torch(out).generation_config
    assert (generation.do_sample, generation.temperature, generation.top_k) == (True, 0.6, 0)
    assert generation.repetition_penalty in (None, 1)
    card, last = (out / "README.md").read_text(), jaxrlhf.read_metrics(settings.run_dir)[-1]
    assert "# GRPO on `my base`" in card and "| `rollout.temperature` | `0.6` |" in card and str(tmp_path) not in card
    assert f"| {last['eval/reward']:.3g} ± {last['eval/reward_stderr']:.2g} | held out, step 0 → 2 |" in card
    assert "| `rewards[0].fn` | `odd_share` |" in card
    assert huggingface_hub.ModelCard(card).data.tags == ["jaxrlhf"]

    export_checkpoint(settings.run_dir, tmp_path / "again")
    assert (tmp_path / "again/README.md").read_text() == card
    write_model_card(epath.Path(out), RunFolder(settings.run_dir), 1)
    newer = (out / "README.md").read_text()
    assert "up to step 1." in newer
    (out / "README.md").write_text(edited := newer.replace("# GRPO", "# My GRPO"))
    write_model_card(epath.Path(out), RunFolder(settings.run_dir), 2)
    assert (out / "README.md").read_text() == edited


@pytest.mark.slow
def test_an_export_is_prompted_as_its_run_was(zoo, tmp_path):
    template = CHAT_TEMPLATE + "{% if enable_thinking is false %}today{% endif %}"
    system = "Answer in ``` fences."
    rows = [{"prompt": "good cat", "chat_template_kwargs": {"enable_thinking": False}}]
    source = config.Source(rows, system_prompt=system, chat_template_kwargs={"enable_thinking": True})
    actor, sizes = zoo(tokenizer={"template": template}), {"prompts_per_step": 1, "max_prompt_tokens": 64}
    settings = online_config(
        config.GRPO, zoo, tmp_path, actor=actor, data=source, steps=1, rollout=sizes | {"stop": ["\nQ:"]}
    )
    out = jaxrlhf.run(settings)
    line = read_jsonl(tmp_path / "run/rollouts/step_000001.jsonl")[0]
    for folder in (out, export_command.export(settings.run_dir, tmp_path / "again")):
        prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
        assert prompt(line["messages"][:2], add_generation_prompt=True)["input_ids"] == line["prompt_ids"]
        assert "today" not in prompt(line["messages"][:2], tokenize=False, enable_thinking=True)
        card = (folder / "README.md").read_text()
        assert f"``````\n{system}\n``````" in card and '["\\nQ:"]' in card and '{"enable_thinking": false}' in card


def test_defaults_in_real_templates_do_what_the_same_keywords_do():
    variables = {"enable_thinking": False, "reasoning_effort": "low", "model_identity": "It's {{ me }} %}\n\\ 猫"}
    turns, tokenizer, changed = [{"role": "user", "content": "Hi"}], make_tokenizer(), 0
    for name in ("qwen3", "gptoss", "qwen2_5"):
        original = (importlib.resources.files("trl") / f"chat_templates/{name}.jinja").read_bytes()
        for head in (b"", b"\n", b"  {# Indented. #}"):
            [exported] = with_template_defaults({"chat_template.jinja": head + original}, variables).values()
            plain, trained, served = (
                tokenizer.apply_chat_template(turns, chat_template=text.decode(), add_generation_prompt=True, **given)
                for text, given in ((head + original, {}), (head + original, variables), (exported, {}))
            )
            assert served == trained
            changed += served != plain
    assert changed == 6


def test_a_run_folder_can_neither_run_its_code_nor_reach_outside_itself(zoo, tmp_path):
    base, ran = Path(edited_copy(zoo(), tmp_path / "base")), tmp_path / "ran"
    (base / "own.py").write_text(
        "import transformers\nclass OwnTokenizerFast(transformers.PreTrainedTokenizerFast): ...\n"
    )
    tokenizer = json.loads((base / "tokenizer_config.json").read_text())
    tokenizer |= {"tokenizer_class": "OwnTokenizerFast", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizerFast"]}}
    (base / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    model, run = config.Model(base, optimizer=OPTIMIZER, trust_remote_code=True), tmp_path / "run"
    jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=model, steps=1))
    with (run / "models/actor/own.py").open("a") as code:
        code.write(f"open({str(ran)!r}, 'w').close()\n")
    record = json.loads((run / "config.json").read_text())
    for is_trusted in (False, True):
        record["models"]["actor"]["trust_remote_code"] = is_trusted
        (run / "config.json").write_text(json.dumps(record))
        with pytest.raises(UserError, match="trust_remote_code=True"):
            export_checkpoint(run, tmp_path / "out")
    assert not ran.exists()
    flags = ["--run", str(run), "--out", str(tmp_path / "out"), "--trust-remote-code"]
    assert cli.run_command(export_command.main, flags) == 0 and ran.exists()

    record["models"]["actor"]["files"].append("../../../ran")
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="lies outside it"):
        export_checkpoint(run, tmp_path / "other", trust_remote_code=True)


def test_only_the_models_own_code_is_exported(zoo, tmp_path):
    as_internlm2(zoo(), base := tmp_path / "base", auto_map={"AutoConfig": "modeling.Config"})
    needed = {
        "modeling.py": "from .layers import Block\n",
        "layers.py": "from . import modeling, rope\n",
        "rope.py": "",
    }
    for name, code in (needed | {"upload.py": "from .layers import Block\nKEY = 'mine'\n"}).items():
        (base / name).write_text(code)
    files = description_files(open_model(config.Model(base)), is_classifier=False)
    assert {name for name in files if name.endswith(".py")} == needed.keys()

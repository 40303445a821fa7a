import dataclasses
import importlib.util
import json
import math
import re
import shutil

import jax
import pytest

from jaxrlhf import UserError, config
from jaxrlhf.planning.memory import _working_bytes, absent_devices, describe_stage, make_plan, resident_bytes
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import describe
from jaxrlhf.runtime.programs import Program
from jaxrlhf.runtime.tpus import WITHOUT_A_TPU, parse_slice
from jaxrlhf.stages.loop import make_stage
from tests.harness import command, offline_config, online_config, pair_rows, write_config
from tests.tiny import write_jsonl

needs_compiler = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="libtpu is for Linux on x86-64")


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("v5e-8", "v5e:2x4"),
        ("v5litepod-64", "v5e:8x8"),
        ("v6e-32", "v6e:4x8"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-64", "v5:2x4x4"),
    ],
)
def test_slice_names(name, topology):
    assert parse_slice(name)[1] == topology


@pytest.mark.parametrize("name", ["v5e", "v3-8", "v5e-12", "v4-4"])
def test_an_unknown_slice_is_refused(name):
    with pytest.raises(UserError):
        parse_slice(name)


def config_only(folder, out):
    out.mkdir()
    shutil.copy(f"{folder}/config.json", out)
    return str(out)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize("kind", [config.PPO, config.DPO])
def test_a_plan_has_the_programs_and_the_resident_bytes_of_the_real_run(zoo, tmp_path, monkeypatch, kind):
    def settings(actor, judge):
        rows = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", pair_rows(3, seed=5)))]
        if kind is config.DPO:
            model = config.Model(actor, lora=config.LoRA(2), quantize="nf4")
            return offline_config(kind, zoo, tmp_path, model=model, max_tokens=48, eval_data=rows)
        models = {"actor": config.Model(actor), "critic": config.Critic(judge), "rewards": [config.RewardModel(judge)]}
        return online_config(
            kind, zoo, tmp_path, pretrain=config.Pretrain(rows, max_tokens=48), eval_data=rows, **models
        )

    def context():
        return dataclasses.replace(Context.on_devices(config.Mesh(fsdp=2), 64), shapes_fit_data=False)

    planned = describe_stage(
        settings(config_only(zoo(), tmp_path / "a"), config_only(zoo(head="score"), tmp_path / "b")), context()
    )
    stage, called, call = make_stage(settings(zoo(), zoo(head="score")), context()), {}, Program.__call__
    for learner in stage.learners.values():
        learner.load(0, None)
    for model in stage.frozen_models:
        model.load()
    monkeypatch.setattr(
        Program, "__call__", lambda self, *arguments: call(called.setdefault(self.name, self), *arguments)
    )
    stage.step(1), stage.evaluate(1)
    assert {program.name: program.lower().as_text() for program in planned.programs} == {
        name: program.lower().as_text() for name, program in called.items()
    }
    held = jax.tree.leaves(
        [[model.weights for model in stage.models], [learner.state for learner in stage.learners.values()]]
    )
    distinct = {id(array): array for array in held}.values()
    assert sum(resident_bytes(planned).values()) == sum(array.addressable_shards[0].data.nbytes for array in distinct)


def model_folder(folder, layers, hidden):
    folder.mkdir()
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_attention_heads": hidden // 128}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 4096, **sizes})
    )
    return str(folder)


def plannable(folder, **options):
    settings = {
        "data": [config.Source("absent.jsonl")],
        "rollout": config.Rollout(8, max_prompt_tokens=128, max_new_tokens=128),
    }
    return config.PPO(
        "gs://none/run",
        actor=config.Model(folder),
        rewards=[config.RewardModel(folder + "-reward")],
        **settings | options,
    )


def all_gathered_shapes(text):
    return re.findall(r"= \(?(\w+\[[\d,]*\])[^=]*? all-gather(?:-start)?\(", text)


@needs_compiler
@pytest.mark.slow
def test_on_a_v5e_slice_splash_attention_is_used_and_the_decode_loop_gathers_no_weights(tmp_path, monkeypatch):
    for name, value in WITHOUT_A_TPU.items():
        monkeypatch.setenv(name, value)
    model_folder(tmp_path / "m-reward", 2, 512)
    rollout = config.Rollout(8, max_prompt_tokens=128, max_new_tokens=128, engine=config.JaxSampler(2))
    settings = plannable(model_folder(tmp_path / "m", 2, 512), rollout=rollout)
    context = Context.on_devices(settings.mesh, 512, absent_devices("v5e-8"))
    stage = describe_stage(settings, context)
    plan = make_plan(stage, context.device_bytes)
    assert plan.fits and plan.peak > sum(plan.resident.values()) > 0
    texts = {program.name: program.compiled.as_text() for program in stage.programs}
    for name in ("prefill", "reference", "reward model", "actor gradient", "critic gradient"):
        assert "splash_mha_fwd" in texts[name] and ("splash_mha_dkv" in texts[name]) == name.endswith("gradient")

    def weight_sized(name):
        sizes = [
            (shape, math.prod(json.loads(shape[shape.index("[") :]))) for shape in all_gathered_shapes(texts[name])
        ]
        return {shape for shape, size in sizes if size >= 512 * 512 // 2}

    assert not weight_sized("decode") and "all-reduce" in texts["decode"]
    assert weight_sized("reference") and all(shape.startswith("bf16") for shape in weight_sized("actor gradient"))
    tight = make_plan(stage, plan.peak - 1)
    assert not tight.fits and "larger slice" in tight.advice


@needs_compiler
def test_a_model_that_is_too_large_exits_with_3(tmp_path):
    model_folder(tmp_path / "m-reward", 32, 4096)
    file = write_config(tmp_path / "c.py", plannable(model_folder(tmp_path / "m", 32, 4096)))
    result = command("plan", "--config", file, "--topology", "v5e-8", "--json")
    found = json.loads(result.stdout)
    assert result.returncode == 3 and "lora" in result.stderr
    parameters = 32 * 13 * 4096**2
    assert not found["fits"] and found["peak_bytes_per_chip"] == pytest.approx(
        parameters * (12 + 12 + 2 + 2) / 8, rel=0.01
    )


@needs_compiler
@pytest.mark.parametrize("topology", ["v4-16", "v5e-4"])
def test_a_program_that_the_compiler_refuses_still_gets_its_size(monkeypatch, topology):
    for name, value in WITHOUT_A_TPU.items():
        monkeypatch.setenv(name, value)
    rows = describe(Context.on_devices(None, None, absent_devices(topology)).mesh, (110_000, 128), "float32")
    program = Program("too large", lambda x: jax.numpy.sort(x @ x.T).sum(0), (rows,), rows.sharding)
    product = 110_000**2 * 4
    assert product <= _working_bytes(program)[0] <= 3 * product

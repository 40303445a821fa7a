import dataclasses
import importlib.util
import json
import math
import re

import jax
import pytest

from jaxrlhf import config
from jaxrlhf.commands.planning.estimates import estimate_whole
from jaxrlhf.commands.planning.machines import Machine, parse_topology
from jaxrlhf.commands.planning.plans import make_plan
from jaxrlhf.commands.planning.stand_ins import with_stand_ins
from jaxrlhf.runtime.attached import WITHOUT_A_TPU
from jaxrlhf.runtime.mesh import abstract_array
from jaxrlhf.runtime.programs import Program
from jaxrlhf.training.loop import make_trainer
from tests.harness import command, write_config
from tests.planning.models import context_on, plannable

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs [tpu]")]


@pytest.fixture(autouse=True)
def without_a_tpu(monkeypatch):
    for name, value in WITHOUT_A_TPU.items():
        monkeypatch.setenv(name, value)


def all_gathered_shapes(text):
    return re.findall(r"= \(?(\w+\[[\d,]*\])[^=]*? all-gather(?:-start)?\(", text)


def test_on_a_v5e_slice_splash_attention_is_used_and_the_decode_loop_gathers_no_weights(tmp_path):
    settings, machine = plannable(tmp_path, 2, 512, config.JaxSampler(2), microbatch_tokens=512), Machine("v5e", 8)
    plan = make_plan(settings, [machine])
    assert plan.fits and plan.memory.peak > sum(plan.memory.resident.values()) > 0
    assert plan.work["actor gradient"].flops > 2 * plan.work["reference"].flops > 0
    with with_stand_ins(settings) as stand_in:
        stage = make_trainer(stand_in, context_on(machine, 512))
    texts = {program.name: program.compiled.as_text() for program in stage.programs}
    for name in ("reference", "reward model", "actor gradient", "critic gradient"):
        assert "splash_mqa_fwd" in texts[name] and ("splash_mqa_dkv" in texts[name]) == name.endswith("gradient")
    assert all("paged_attention" in texts[name] for name in ("prefill", "decode"))

    def weight_sized(name):
        sizes = [
            (shape, math.prod(json.loads(shape[shape.index("[") :]))) for shape in all_gathered_shapes(texts[name])
        ]
        return {shape for shape, size in sizes if size >= 512 * 512 // 2}

    assert not weight_sized("decode") and "all-reduce" in texts["decode"]
    assert weight_sized("reference") and all(shape.startswith("bf16") for shape in weight_sized("actor gradient"))
    tight = dataclasses.replace(plan.memory, limit=plan.memory.peak - 1)
    assert not tight.fits and "more chips" in tight.advice


def test_a_model_that_is_too_large_exits_with_3(tmp_path):
    file = write_config(tmp_path / "c.py", plannable(tmp_path, 64, 4096))
    result = command("plan", "--config", file, "--topology", "v5e-8", "--json")
    found = json.loads(result.stdout)
    assert result.returncode == 3 and "lora" in result.stderr
    parameters = 64 * 13 * 4096**2
    assert not found["fits"] and found["peak_bytes_per_chip"] == pytest.approx(
        parameters * (12 + 12 + 2 + 2) / 8, rel=0.01
    )


@pytest.mark.parametrize("topology", ["v4-16", "v5e-4"])
def test_a_program_that_the_compiler_refuses_still_gets_its_size(topology):
    rows = abstract_array(context_on(*parse_topology(topology)).mesh, (110_000, 128), "float32")
    program = Program("too large", lambda x: jax.numpy.sort(x @ x.T).sum(0), (rows,), rows.sharding)
    product = 110_000**2 * 4
    assert product <= estimate_whole(program).working_bytes <= 3 * product
